// What survives a reload. Session storage belongs to one tab, so two tabs never overwrite each other's chat.

// Apps mounted under different prefixes share an origin, and so its storage.
const keyOf = (name) => `spurdog:${location.pathname}:${name}`;

/** Null if nothing is saved, or if the browser blocks storage. */
export function load(name, area = "sessionStorage") {
  try {
    return JSON.parse(window[area].getItem(keyOf(name)));
  } catch {
    return null;
  }
}

/** False if it doesn't fit, or if the browser blocks storage. */
export function save(name, value, area = "sessionStorage") {
  try {
    window[area].setItem(keyOf(name), JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** Saves as much as fits, with null in place of the oldest images. Returns a warning, or "" if all was saved. */
export function saveChat(turns, draft) {
  const copies = [...turns, draft].map((each) => ({ ...each, images: [...each.images] }));
  const attempt = () => save("chat", { turns: copies.slice(0, -1), draft: copies.at(-1) });
  if (attempt()) return "";
  for (const { images } of copies) {
    for (const index of images.keys()) {
      images[index] = null;
      if (attempt()) return "The browser's storage is full, so a reload will lose the oldest images.";
    }
  }
  save("chat", null); // An earlier state must not come back as if it were the latest.
  return "The browser can't store this chat, so a reload will lose it.";
}
