// Keeps the end of the conversation in view, unless the reader has scrolled away from it.

const NEAR_PX = 32;

/** Returns a function that goes to the end and follows again. */
export function followEnd(view, content) {
  let last = { top: 0, height: 0 };
  const remember = () => (last = { top: view.scrollTop, height: view.clientHeight });

  function follow() {
    view.classList.add("following");
    view.scrollTop = view.scrollHeight;
    remember();
  }

  view.addEventListener("scroll", () => {
    const gap = view.scrollHeight - view.scrollTop - view.clientHeight;
    // Distance alone says nothing: the end also moves away when text arrives or the view shrinks.
    const wentUp = view.scrollTop < last.top && view.clientHeight === last.height;
    if (wentUp && gap > 1) view.classList.remove("following");
    else if (gap < NEAR_PX) view.classList.add("following");
    remember();
  });
  const observer = new ResizeObserver(() => (view.classList.contains("following") ? follow() : remember()));
  observer.observe(view);
  observer.observe(content);
  follow();
  return follow;
}
