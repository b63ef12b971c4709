// A reply's Markdown. The server parses it to a tree of `[tag, attributes, children]`, and this builds the DOM.

import { copy } from "./clipboard.js";

const PERIOD_MS = 80;
// More text can still change the last two blocks: a paragraph "2" may become the next item of a list.
const OPEN_BLOCKS = 2;
const DIRECTED = /^(p|h\d|ul|ol|blockquote|th|td)$/;
const RTL_LETTER = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;

function proseOf(node) {
  if (typeof node === "string") return node;
  return ["pre", "code"].includes(node[0]) ? "" : node[2].map(proseOf).join(" ");
}

/** Goes by most of the words. `dir="auto"` goes by the first, and an Arabic sentence may start with "Python". */
function directionOf(node) {
  const words = proseOf(node).match(/\p{L}[\p{L}\p{M}]*/gu);
  if (!words) return {};
  return { dir: 2 * words.filter((word) => RTL_LETTER.test(word)).length >= words.length ? "rtl" : "ltr" };
}

/** Adds what the page wants around the Markdown: directions, Copy buttons, and room for a table to scroll. */
function decorate(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, children] = node;
  if (tag === "pre") {
    const language = ["span", { class: "note" }, [attributes["data-language"]]];
    const button = ["button", { type: "button", class: "quiet", "aria-label": "Copy code" }, ["Copy"]];
    return ["div", { class: "code", dir: "ltr" }, [["div", {}, [language, button]], ["pre", {}, children]]];
  }
  if (tag === "code") return [tag, { dir: "auto" }, children];
  const element = [tag, { ...attributes, ...(DIRECTED.test(tag) && directionOf(node)) }, children.map(decorate)];
  return tag === "table" ? ["div", { class: "table", ...directionOf(node) }, [element]] : element;
}

function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

function patchElement(element, [tag, attributes, children]) {
  for (const name of element.getAttributeNames()) if (!(name in attributes)) element.removeAttribute(name);
  for (const [name, value] of Object.entries(attributes)) {
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  if (tag !== "button" || !element.hasChildNodes()) patch(element, children); // It may be saying "Copied".
}

/** Changes only what differs, so that the reader's selection, focus and sideways scrolling stay. */
function patch(parent, nodes) {
  let current = parent.firstChild;
  for (const node of nodes) {
    const isText = typeof node === "string";
    if (current?.nodeName.toLowerCase() !== (isText ? "#text" : node[0])) {
      const fresh = isText ? new Text() : document.createElement(node[0]);
      if (current) current.replaceWith(fresh);
      else parent.append(fresh);
      current = fresh;
    }
    (isText ? patchText : patchElement)(current, node);
    current = current.nextSibling;
  }
  while (current && parent.lastChild !== current) parent.lastChild.remove();
  current?.remove();
}

export class MarkdownView {
  #element;
  #parse;
  #text = "";
  #settled = { blocks: [], lines: 0 };
  #stale = false;
  #running = false;
  #refused = false;
  #plain = false;

  constructor(element, parse) {
    this.#element = element;
    this.#parse = parse;
    element.addEventListener("click", ({ target }) => {
      if (target.matches(".code button")) copy(target.closest(".code").querySelector("pre").textContent, target);
    });
  }

  /** Shows a text without waiting for the server. `refresh` then formats it. */
  showPlain(text) {
    this.#text = text;
    if (text) this.#fallBack(text);
  }

  /** Shows a text that extends the previous one. */
  update(text) {
    this.#text = text;
    this.#run();
  }

  /** Formats what is shown as plain text, if anything is. */
  async refresh() {
    if (this.#plain) await this.#run();
  }

  /** Renders now, or else once the render in progress and a pause after it are over. */
  async #run() {
    this.#stale = true;
    if (this.#running) return;
    this.#running = true;
    this.#stale = false;
    await this.#render();
    setTimeout(() => {
      this.#running = false;
      if (this.#stale) this.#run();
    }, PERIOD_MS);
  }

  async #render() {
    // Only the unsettled end is sent, so a long reply costs the server no more per update than a short one.
    const settled = this.#settled;
    const tail = this.#text.split(/\r\n?|\n/).slice(settled.lines).join("\n");
    if (this.#refused) return this.#fallBack(tail);
    try {
      const { blocks, lines } = await this.#parse(tail);
      const all = [...settled.blocks, ...blocks.map(decorate)];
      patch(this.#element, all);
      this.#plain = false;
      if (blocks.length > OPEN_BLOCKS) {
        this.#settled = { blocks: all.slice(0, -OPEN_BLOCKS), lines: settled.lines + lines.at(-OPEN_BLOCKS) };
      }
    } catch (error) {
      this.#refused = [413, 422].includes(error.status); // More of the same text would be refused too.
      this.#fallBack(tail);
    }
  }

  #fallBack(tail) {
    this.#plain = true;
    patch(this.#element, [...this.#settled.blocks, ["p", { class: "plain", dir: "auto" }, [tail]]]);
  }
}
