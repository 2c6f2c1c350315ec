"""Usage: device_plugin.py UUID... Offers these ids to the kubelet as nvidia.com/gpu."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

FOLDER = "unix:///var/lib/kubelet/device-plugins"
SOCKET = "stand-in-gpu.sock"

messages, services = grpc.protos_and_services("device_plugin.proto")


class DevicePlugin(services.DevicePluginServicer):
    def __init__(self, uuids):
        self.uuids = uuids

    def GetDevicePluginOptions(self, request, context):  # noqa: N802 - gRPC's name
        return messages.Empty()

    def ListAndWatch(self, request, context):  # noqa: N802
        yield messages.Inventory(devices=[{"id": id_, "health": "Healthy"} for id_ in self.uuids])
        threading.Event().wait()

    def Allocate(self, request, context):  # noqa: N802
        granted = [",".join(container.device_ids) for container in request.containers]
        return messages.Grants(
            containers=[{"env": {"NVIDIA_VISIBLE_DEVICES": uuids}} for uuids in granted]
        )


def main():
    server = grpc.server(ThreadPoolExecutor(4))
    services.add_DevicePluginServicer_to_server(DevicePlugin(sys.argv[1:]), server)
    server.add_insecure_port(f"{FOLDER}/{SOCKET}")
    server.start()
    kubelet = services.RegistrationStub(grpc.insecure_channel(f"{FOLDER}/kubelet.sock"))
    request = messages.RegisterRequest(
        version="v1beta1", endpoint=SOCKET, resource_name="nvidia.com/gpu"
    )
    kubelet.Register(request, wait_for_ready=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
