// The list of turns. The messages that are sent are made from it, so they are always what is shown.

import { Turn } from "./turn.js";

function contentOf({ text, images }) {
  if (!images.length) return text;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

export class Conversation {
  turns = [];
  #element;
  #parse;
  #askAgain;

  /** `askAgain` is called with a question and the index of the turn that it replaces. */
  constructor(element, parse, askAgain) {
    this.#element = element;
    this.#parse = parse;
    this.#askAgain = (turn, question) => askAgain(question, this.turns.indexOf(turn));
  }

  newTurn(data) {
    return new Turn(data, this.#parse, this.#askAgain);
  }

  /** Puts `turns` in place of those from `index` on, and returns those. */
  replaceFrom(index, turns) {
    const removed = this.turns.splice(index, Infinity, ...turns);
    for (const { element } of removed) element.remove();
    this.#element.append(...turns.map(({ element }) => element));
    return removed;
  }

  /** Formats the answers that are plain text. The newest go first, since they are the ones in view. */
  async refresh() {
    for (const turn of [...this.turns].reverse()) await turn.refresh();
  }

  get hasImages() {
    return this.turns.some(({ data }) => data.images.some(Boolean));
  }

  /** A question with no answer joins the next one, since many chat templates need the roles to alternate. */
  messages() {
    const messages = [];
    let unanswered = [];
    for (const [index, { data }] of this.turns.entries()) {
      unanswered.push(data);
      if (!data.answer && index < this.turns.length - 1) continue;
      const text = unanswered.map((each) => each.text).filter(Boolean).join("\n\n");
      const images = unanswered.flatMap((each) => each.images).filter(Boolean);
      messages.push({ role: "user", content: contentOf({ text, images }) });
      if (data.answer) messages.push({ role: "assistant", content: data.answer });
      unanswered = [];
    }
    return messages;
  }
}
