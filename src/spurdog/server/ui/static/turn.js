// One question and its reply, on the page.

import { copy } from "./clipboard.js";
import { isBlank, submitOnEnter } from "./composer.js";
import { ImageList } from "./images.js";
import { MarkdownView } from "./markdown.js";

export class Turn {
  element = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  /** What is shown, saved and sent. `ending` is empty until the reply ends. */
  data;
  #markdown;
  #tokens = 0;
  #first = null;
  #rate = 0;

  /** `askAgain` is called with this turn and the question to ask in its place. */
  constructor(data, parse, askAgain) {
    this.data = { model: "", reasoning: "", answer: "", ending: "", ...data };
    const { text, images, model, reasoning, answer, ending } = this.data;
    new ImageList(this.#part("asked .images")).images = images;
    this.#part("question").textContent = text;
    this.#part("reasoning").append(reasoning);
    this.#part("ending").textContent = ending || "Waiting for the model…";
    this.#markdown = new MarkdownView(this.#part("answer"), parse);
    this.#markdown.showPlain(answer);
    this.setModel(model);
    this.#showParts();

    this.#part("copy").addEventListener("click", ({ target }) => copy(this.data.answer, target));
    this.#part("retry").addEventListener("click", () => askAgain(this, { text, images }));
    this.#setUpEditor((question) => askAgain(this, question));
  }

  #part(name) {
    return this.element.querySelector(`.${name}`);
  }

  #showParts() {
    this.element.querySelector("details").hidden = !this.data.reasoning;
    this.#part("copy").hidden = !this.data.answer;
    this.element.setAttribute("aria-busy", !this.data.ending);
  }

  #setUpEditor(ask) {
    const form = this.#part("editor");
    const field = form.querySelector("textarea");
    const list = new ImageList(form.querySelector(".images"), () => field.focus());
    const show = (editing) => {
      form.hidden = !editing;
      this.#part("asked").hidden = editing;
      (editing ? field : this.#part("edit")).focus();
    };
    this.#part("edit").addEventListener("click", () => {
      field.value = this.data.text;
      list.images = this.data.images;
      show(true);
    });
    this.#part("cancel").addEventListener("click", () => show(false));
    form.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation(); // Elsewhere it stops the reply.
      show(false);
    });
    submitOnEnter(field);
    // The form is left open, so that the edit is still there if a failure brings this turn back.
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      const question = { text: field.value, images: list.images };
      if (!isBlank(question)) ask(question);
    });
  }

  get started() {
    return Boolean(this.data.reasoning || this.data.answer);
  }

  setModel(model) {
    this.#part("speaker").textContent = this.data.model = model;
  }

  /** Formats an answer that is shown as plain text. */
  refresh() {
    return this.#markdown.refresh();
  }

  /** Adds to a field of `data`, leaving out the space before its first word, and returns what was added. */
  #append(field, text) {
    const added = this.data[field] ? text : text.trimStart();
    this.data[field] += added;
    return added;
  }

  add({ choices: [choice], usage }) {
    this.#part("reasoning").firstChild.appendData(this.#append("reasoning", choice?.delta.reasoning_content ?? ""));
    if (this.#append("answer", choice?.delta.content ?? "")) this.#markdown.update(this.data.answer);
    if (this.started) this.#part("ending").textContent = "";
    this.#showParts();
    if (usage?.completion_tokens > this.#tokens) {
      this.#tokens = usage.completion_tokens;
      const time = performance.now();
      this.#first ??= { time, tokens: this.#tokens };
      const seconds = (time - this.#first.time) / 1000;
      // Over less, it would measure how the chunks were bunched.
      if (seconds > 0.1) this.#rate = (this.#tokens - this.#first.tokens) / seconds;
    }
  }

  get tokens() {
    return this.#tokens;
  }

  /** `why` is empty if the model ended the reply itself. */
  end(why) {
    const count = `${this.#tokens.toLocaleString("en")} token${this.#tokens === 1 ? "" : "s"}`;
    const rate = this.#rate && `${this.#rate.toFixed(this.#rate < 10 ? 1 : 0)} a second`;
    this.#part("ending").textContent = this.data.ending = [why, count, rate].filter(Boolean).join(" · ");
    this.#showParts();
  }
}
