// The input box: the draft, its images, and the Send and Stop buttons.

import { APIError } from "./client.js";
import { ImageList, readImage } from "./images.js";

const $ = (id) => document.getElementById(id);

export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    // An input method uses Enter to confirm a word. Safari shows that only by the key code.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

export const isBlank = ({ text, images }) => !text.trim() && !images.length;

export class Composer {
  #list;
  #reading = Promise.resolve();

  constructor({ onSend, onStop, onImages, onError }) {
    this.#list = new ImageList($("attachments"), () => {
      this.focus();
      onImages();
    });
    const attach = (files) => {
      if ($("attach").hidden) return onError(new APIError("This model doesn't take images."));
      // One at a time, so that they keep their order.
      for (const file of files) this.#reading = this.#reading.then(() => this.#add(file)).then(onImages, onError);
      this.focus();
    };

    submitOnEnter($("message"));
    $("composer").addEventListener("submit", async (event) => {
      event.preventDefault();
      await this.#reading;
      if (!isBlank(this.draft)) onSend(this.draft);
    });
    $("stop").addEventListener("click", onStop);
    $("attach").addEventListener("click", () => $("files").click());
    $("files").addEventListener("change", () => {
      attach([...$("files").files]);
      $("files").value = ""; // So that the same file can be chosen again.
    });
    $("message").addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // A spreadsheet puts a picture of the cells beside their text, and the text is what is meant.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      attach([...files]);
    });
    // Left to the browser, a dropped file would replace the page.
    document.addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
    document.addEventListener("drop", (event) => {
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      attach([...event.dataTransfer.files]);
    });
  }

  async #add(file) {
    const image = await readImage(file);
    this.#list.images = [...this.#list.images, image];
  }

  get draft() {
    return { text: $("message").value, images: this.#list.images };
  }

  set draft({ text, images }) {
    $("message").value = text;
    this.#list.images = images;
  }

  /** Puts back a question that wasn't answered, ahead of whatever has been typed since. */
  giveBack(question) {
    const { text, images } = this.draft;
    this.draft = { text: [question.text, text].filter(Boolean).join("\n\n"), images: [...question.images, ...images] };
  }

  offerImages(offered) {
    $("attach").hidden = !offered;
  }

  showReplying(replying) {
    // The button that starts or stops a reply is then hidden or disabled, and would take the focus with it.
    if (replying || document.activeElement === $("stop")) this.focus();
    $("send").disabled = replying;
    $("stop").hidden = !replying;
  }

  focus() {
    // On a phone that would open the keyboard over the chat.
    if (!matchMedia("(pointer: coarse)").matches) $("message").focus();
  }
}
