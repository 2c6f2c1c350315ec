{{/*
The CEL of the admission policy. docs/kubernetes.md says what it adds to a pod, and why.
Every optional field is read with `?`, since an error would leave the pod unwatched.
*/}}

{{- define "gpuvitals.injection.asksForGpus" -}}
(c.?resources.?limits.orValue({}).exists(name, name.startsWith('nvidia.com/'))
  || size(c.?resources.?claims.orValue([])) > 0)
{{- end }}

{{- define "gpuvitals.injection.conditions" -}}
- name: asks-for-gpus
  expression: |-
    object.spec.containers.exists(c, {{ include "gpuvitals.injection.asksForGpus" . | nindent 6 }})
# A static pod is run from its file, and the API server holds only a mirror of it.
- name: is-no-mirror
  expression: "!('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))"
# It has the probe already, by hand or as a copy of a watched pod, or our names would clash.
- name: has-nothing-of-ours
  expression: |-
    !object.spec.?volumes.orValue([]).exists(v, v.name in ['gpuvitals', 'gpuvitals-probe'])
    && !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
      c.name.startsWith('gpuvitals-')
      || c.?volumeMounts.orValue([]).exists(m, m.mountPath.startsWith('/.gpuvitals')))
{{- if .Values.injection.waitForExporter }}
# A pod cannot start without the image, so some exporter must have run from this very one.
- name: the-image-has-run
  expression: |-
    params.spec.template.spec.containers[0].image == {{ include "gpuvitals.image" . | quote }}
    && params.status.?observedGeneration.orValue(0) == params.metadata.generation
    && params.status.?updatedNumberScheduled.orValue(0) + params.status.?numberAvailable.orValue(0)
      > params.status.?desiredNumberScheduled.orValue(0)
{{- end }}
{{- end }}

{{- define "gpuvitals.injection.variables" -}}
- name: containers
  expression: object.spec.containers
# The positions of the containers to watch.
- name: watched
  expression: |-
    variables.containers.transformList(i, c, {{ include "gpuvitals.injection.asksForGpus" . | nindent 6 }}, i)
# Of those, the ones whose PYTHONPATH the pod does not spell out, so it may be the image's.
- name: unseen
  expression: |-
    variables.watched.filter(i,
      !variables.containers[i].?env.orValue([]).exists(e, e.name == 'PYTHONPATH' && !has(e.valueFrom)))
- name: labels
  expression: object.metadata.?labels.orValue({})
- name: controller
  expression: |-
    object.metadata.?ownerReferences.orValue([]).filter(o, o.?controller.orValue(false))
# workloads/pod_metadata.py has the same rules, for pods that are read from the API server.
- name: workload
  expression: |-
    'jobset.sigs.k8s.io/jobset-name' in variables.labels
      ? 'JobSet/' + variables.labels['jobset.sigs.k8s.io/jobset-name']
    : 'training.kubeflow.org/job-name' in variables.labels
      ? (variables.controller.exists(o, o.kind != 'Job') ? variables.controller[0].kind : 'MPIJob')
        + '/' + variables.labels['training.kubeflow.org/job-name']
    : 'ray.io/cluster' in variables.labels
      ? 'RayCluster/' + variables.labels['ray.io/cluster']
    : variables.controller.exists(o, o.kind == 'Job')
      ? 'Job/' + variables.controller[0].name
    : ''
- name: shell
  expression: "['/.gpuvitals/shell/loader', '--library-path', '/.gpuvitals/shell', '/.gpuvitals/shell/sh']"
- name: hostIP
  expression: "{'fieldRef': {'fieldPath': 'status.hostIP'}}"
- name: env
  expression: |-
    {{- if eq (int .Values.port) 9477 }}
    [dyn({'name': dyn('GPUVITALS_ADVERTISE_ADDRESS'), 'valueFrom': dyn(variables.hostIP)})]
    {{- else }}
    [dyn({'name': dyn('GPUVITALS_HOST_IP'), 'valueFrom': dyn(variables.hostIP)}),
      dyn({'name': 'GPUVITALS_ADVERTISE_ADDRESS', 'value': '[$(GPUVITALS_HOST_IP)]:{{ .Values.port }}'})]
    {{- end }}
    + (variables.workload == '' ? [] : [dyn({'name': 'GPUVITALS_WORKLOAD', 'value': variables.workload})])
{{- end }}

{{/*
The fields that an init container shares with the watched container `c`. With the same resources
and security context it passes the same quotas and rules, and the pod keeps its size, its
quality of service and its NUMA node.
*/}}
{{- define "gpuvitals.injection.likeItsContainer" -}}
'resources': dyn(c.resources),
'securityContext': dyn(c.?securityContext.orValue({})),
'workingDir': dyn('/'),
'volumeMounts': dyn([{'name': 'gpuvitals-probe', 'mountPath': '/.gpuvitals'}])
{{- end }}

{{- define "gpuvitals.injection.patches" -}}
[
  JSONPatch{op: 'add', path: '/spec/volumes', value: object.spec.?volumes.orValue([]) + [
    dyn({'name': dyn('gpuvitals-probe'), 'emptyDir': dyn({'medium': 'Memory'})})
  ]},
  JSONPatch{op: 'add', path: '/spec/initContainers', value: object.spec.?initContainers.orValue([])
    + [variables.containers[variables.watched[0]]].map(c, dyn({
      'name': dyn('gpuvitals-install'),
      'image': dyn({{ include "gpuvitals.image" . | quote }}),
      'imagePullPolicy': dyn('IfNotPresent'),
      'args': dyn(['install-probe', '--with-shell', '/.gpuvitals']),
      'env': dyn([{'name': 'NVIDIA_VISIBLE_DEVICES', 'value': 'void'}]),
      {{- include "gpuvitals.injection.likeItsContainer" . | nindent 6 }}
    }))
    + variables.unseen.map(i, [variables.containers[i]].map(c, dyn({
      'name': dyn('gpuvitals-pythonpath-' + string(i)),
      'image': dyn(c.image),
      'imagePullPolicy': dyn(c.?imagePullPolicy.orValue('IfNotPresent')),
      'command': dyn(variables.shell + ['/.gpuvitals/shell/save-pythonpath', '/.gpuvitals/pythonpath.' + string(i)]),
      'envFrom': dyn(c.?envFrom.orValue([])),
      'env': dyn(c.?env.orValue([]).filter(e, e.name == 'PYTHONPATH') + [
        dyn({'name': 'NVIDIA_VISIBLE_DEVICES', 'value': 'void'}),
        dyn({'name': 'LD_PRELOAD', 'value': ''}),
        dyn({'name': 'LD_AUDIT', 'value': ''})
      ]),
      {{- include "gpuvitals.injection.likeItsContainer" . | nindent 6 }}
    }))[0])
  }
]
+ variables.watched.map(i, JSONPatch{
  op: 'add', path: '/spec/containers/' + string(i) + '/volumeMounts',
  value: variables.containers[i].?volumeMounts.orValue([]) + [
    dyn({'name': dyn('gpuvitals-probe'), 'mountPath': dyn('/.gpuvitals'), 'readOnly': dyn(true)})
  ]
})
+ variables.watched.map(i, [variables.containers[i].?env.orValue([])].map(env, JSONPatch{
  op: 'add', path: '/spec/containers/' + string(i) + '/env',
  value: (i in variables.unseen
    ? [dyn({'name': 'PYTHONPATH', 'value': '/.gpuvitals/bootstrap:/.gpuvitals/pythonpath.' + string(i)})]
      + env.filter(e, e.name != 'PYTHONPATH')
    : env.map(e, e.name != 'PYTHONPATH' || has(e.valueFrom) ? dyn(e) : dyn({
      'name': 'PYTHONPATH',
      'value': '/.gpuvitals/bootstrap' + (e.?value.orValue('') == '' ? '' : ':' + string(e.value))
    })))
    + variables.env.filter(ours, !env.exists(e, e.name == ours.name))
})[0])
+ variables.watched.filter(i, !has(variables.containers[i].lifecycle)).map(i, JSONPatch{
  op: 'add', path: '/spec/containers/' + string(i) + '/lifecycle', value: {}
})
+ variables.watched.filter(i, !variables.containers[i].?lifecycle.?preStop.hasValue()).map(i, JSONPatch{
  op: 'add', path: '/spec/containers/' + string(i) + '/lifecycle/preStop',
  value: {'exec': {'command': variables.shell + ['/.gpuvitals/shell/note-stop']}}
})
{{- end }}
