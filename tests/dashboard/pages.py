"""What a user does on a page, and what they look at."""

import json

from tests.service.harness import ROOT, wait_for

IRIS = [ROOT / "examples" / name for name in ("iris.onnx", "iris_samples.npy")]
PHONE = {"viewport": {"width": 360, "height": 700}}


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def figure(scope, name):
    return scope.get_by_role("group", name=name, exact=True).locator(".value")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def choose(page, files):
    page.get_by_label("Drop a model").set_input_files(files)


def choose_folder(page, folder):
    page.get_by_label("Model folder").set_input_files(folder)


def drop(page, *paths):
    """As from a file manager, which a page's own events cannot imitate for a folder."""
    page.locator(".drop").wait_for()
    devtools = page.context.new_cdp_session(page)
    dragged = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": step, "x": 300, "y": 300, "data": dragged})


def hurried(page):
    """Its comparisons time their candidates for no longer than they must."""
    page.evaluate(
        """() => {
          const { send } = XMLHttpRequest.prototype;
          XMLHttpRequest.prototype.send = function (body) {
            if (body?.has?.("goal")) body.append("seconds", 0);
            send.call(this, body);
          };
        }"""
    )
    return page


def heading(page):
    return page.get_by_role("heading", level=1)


def until(page, condition):
    """Lets the page go on meanwhile."""
    return wait_for(lambda: page.wait_for_timeout(10) or condition())


def cells(page):
    return page.get_by_role("listbox").locator(".cell")


def run(page, output):
    press(page, "Run")
    return json.loads(page.get_by_role("group", name=output, exact=True).text_content())


def stored(server):
    return {entry.network_id for entry in server.client.networks()}


def names(server):
    return {ref for entry in server.client.networks() for ref in entry.refs}
