// What a Copy button does.

const CONFIRM_MS = 1500;

/** The older way, which needs no secure context. */
function copyBySelecting(text) {
  const focused = document.activeElement;
  const field = Object.assign(document.createElement("textarea"), { value: text, readOnly: true, className: "unseen" });
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused?.focus({ preventScroll: true });
  return copied;
}

export async function copy(text, button) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    copied = copyBySelecting(text); // There is no navigator.clipboard over plain HTTP, except on localhost.
  }
  button.textContent = copied ? "Copied" : "Can't copy";
  setTimeout(() => (button.textContent = "Copy"), CONFIRM_MS);
}
