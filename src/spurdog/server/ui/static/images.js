// Attached images: reading them as data URIs, and showing them.

import { APIError } from "./client.js";

const SERVER_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// Every message sends the chat's images again, and they share a few megabytes of storage.
const MAX_EDGE = 2048;
const MAX_BYTES = 2 ** 20;

function dataURI(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

function asJPEG(bitmap, scale) {
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.round(bitmap.width * scale));
  canvas.height = Math.max(1, Math.round(bitmap.height * scale));
  const context = canvas.getContext("2d");
  context.fillStyle = "#fff"; // JPEG has no transparency, and the server also lays images on white.
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.85);
}

/** A small image is sent as it is. Any other that the browser can decode becomes a JPEG. */
export async function readImage(file) {
  let bitmap;
  try {
    bitmap = await createImageBitmap(file);
    const scale = Math.min(1, MAX_EDGE / Math.max(bitmap.width, bitmap.height));
    const fits = scale === 1 && file.size <= MAX_BYTES && SERVER_TYPES.includes(file.type);
    return fits ? await dataURI(file) : asJPEG(bitmap, scale);
  } catch {
    throw new APIError(`${file.name} can't be read as an image. Attach a PNG, JPEG, WebP or GIF.`);
  } finally {
    bitmap?.close();
  }
}

const create = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** A row of images. A null is one that didn't fit in storage. With `onRemove`, each has a button to remove it. */
export class ImageList {
  #element;
  #onRemove;
  #images = [];

  constructor(element, onRemove) {
    this.#element = element;
    this.#onRemove = onRemove;
  }

  get images() {
    return this.#images;
  }

  set images(images) {
    this.#images = images;
    this.#element.replaceChildren(...images.map((image, index) => this.#figure(image, index)));
  }

  #figure(image, index) {
    const figure = create("figure");
    if (image) figure.append(create("img", { src: image, alt: `Image ${index + 1}` }));
    else figure.append(create("p", { className: "lost note", textContent: "Image lost on reload" }));
    if (this.#onRemove) {
      const button = create("button", { type: "button", textContent: "×" });
      button.setAttribute("aria-label", `Remove image ${index + 1}`);
      button.addEventListener("click", () => {
        this.images = this.#images.filter((_, other) => other !== index);
        this.#onRemove();
      });
      figure.append(button);
    }
    return figure;
  }
}
