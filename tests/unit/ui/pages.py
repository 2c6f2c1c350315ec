"""Questions that tests ask of the web UI's page, and jobs to show on it."""

import copy

PHONE = {"viewport": {"width": 360, "height": 740}}
LIVE = ".masthead .live"


def style(page, selector, name):
    script = "(node, name) => getComputedStyle(node)[name]"
    return page.locator(selector).first.evaluate(script, name)


def text(page, selector):
    """The text of every match, with any run of white space as one space."""
    return " ".join(" ".join(page.locator(selector).all_inner_texts()).split())


def fits_the_screen(page):
    """Cards hide what overflows them, so each is asked as well, and so is each GPU's owner."""
    boxes = page.locator("html, .card, .identity > span")
    return boxes.evaluate_all("all => all.every(box => box.scrollWidth <= box.clientWidth)")


def is_on_the_first_screen(page, selector):
    boxes = [each.bounding_box() for each in page.locator(selector).all()]
    return boxes and all(box["y"] + box["height"] <= page.viewport_size["height"] for box in boxes)


def job_like(job, name, state, size=None, culprits=(), **verdict):
    """A copy of the job under another name, with a verdict that has only what is given."""
    job = copy.deepcopy(job) | {"job_id": name, "workload": None}
    if size:
        job["world_size"] = size
        job["ranks"] = [job["ranks"][0] | {"rank": rank, "uuid": None} for rank in range(size)]
    nothing = dict.fromkeys(["cause", "lost_ratio", "location", "advice"])
    job["verdict"] |= nothing | {"evidence": [], "stack": [], "stacks": []}
    job["verdict"] |= {"state": state, "ranks": list(culprits), "summary": f"it is {state}"}
    job["verdict"] |= verdict
    return job
