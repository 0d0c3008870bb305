// The key lasts as long as the tab, and leaves it only in an Authorization header.

import { h } from "./dom.js";
import { sentence } from "./format.js";

const ITEM = "narrowcast-key";
const changeButton = document.querySelector("#change-key");
let asking = null;

export const storedKey = () => sessionStorage.getItem(ITEM);

/** Requests that are refused together wait on one dialog. */
export function askForKey(complaint) {
  asking ??= new Promise((resolve) => {
    const input = h("input", { type: "password", required: true, autocomplete: "off", autofocus: true });
    const onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(ITEM, input.value.trim());
      changeButton.hidden = false;
      asking = null;
      dialog.remove();
      resolve();
    };
    const dialog = h(
      "dialog",
      // Nothing works without a key, so Escape does not dismiss it.
      { "aria-labelledby": "key-title", onclose: () => dialog.isConnected && dialog.showModal() },
      h(
        "form.stack",
        { onsubmit },
        h("h2", { id: "key-title" }, "This server needs a key"),
        h("p.muted", "It is kept in this tab only, until you close it."),
        complaint && h("p.notice.bad", { role: "alert" }, sentence(complaint)),
        h("label.field", "Key", input),
        h("div.row.end", h("button.primary", "Continue")),
      ),
    );
    document.body.append(dialog);
    dialog.showModal();
  });
  return asking;
}

changeButton.hidden = !storedKey();
changeButton.addEventListener("click", () => {
  sessionStorage.removeItem(ITEM);
  location.reload();
});
