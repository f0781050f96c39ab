// Playback of a loop's frames. Images are prefetched and held in a bounded cache.
import { loadImage } from "./dom.js";

const [PREFETCH_COUNT, MAX_CACHED_IMAGES] = [8, 400];

export class Playback {
  frame = 0;
  speed = 1;
  #loop = null;
  #imageCache = new Map();
  #playToken = null;

  // `show(image)` is called for each displayed image, after `frame` has been set to its index.
  constructor(show) {
    this.show = show;
  }

  get playing() {
    return this.#playToken !== null;
  }

  load(loop) {
    const getCacheKey = (state) => state && String([state.number, state.edits.pane]);
    if (getCacheKey(loop) !== getCacheKey(this.#loop)) this.#imageCache = new Map();
    this.#loop = loop;
  }

  #wrapFrame(frame) {
    const count = this.#loop.curve.sizes.length;
    return ((frame % count) + count) % count;
  }

  #fetchImage(frame) {
    const imageCache = this.#imageCache;
    if (!imageCache.has(frame)) {
      const url = `loops/${this.#loop.number}/frames/${frame}?pane=${this.#loop.edits.pane}`;
      imageCache.set(
        frame,
        loadImage(url).catch(() => void imageCache.delete(frame)),
      );
      if (imageCache.size > MAX_CACHED_IMAGES) imageCache.delete(imageCache.keys().next().value);
    }
    return imageCache.get(frame);
  }

  // The most recently requested frame, whose image may still be loading. Keyboard steps start from it.
  requestedFrame = 0;

  async #showFrame(frame) {
    const imageCache = this.#imageCache;
    const requestedFrame = this.#wrapFrame(frame);
    this.requestedFrame = requestedFrame;
    const imagePromise = this.#fetchImage(requestedFrame);
    for (let step = 1; step <= PREFETCH_COUNT; step++)
      this.#fetchImage(this.#wrapFrame(requestedFrame + step));
    const image = await imagePromise;
    if (imageCache !== this.#imageCache || requestedFrame !== this.requestedFrame) return;
    this.frame = requestedFrame;
    if (!image) this.pause();
    this.show(image);
  }

  goTo(frame) {
    this.pause();
    return this.#showFrame(frame);
  }

  pause() {
    if (this.playing) this.requestedFrame = this.frame;
    this.#playToken = null;
  }

  async play() {
    const playToken = (this.#playToken = {});
    let [position, previousTime] = [this.requestedFrame, await new Promise(requestAnimationFrame)];
    while (playToken === this.#playToken) {
      // Playback waits for a late image, so that no part of the cycle is skipped.
      if (this.#wrapFrame(Math.floor(position)) !== this.frame) await this.#showFrame(Math.floor(position));
      const now = await new Promise(requestAnimationFrame);
      position += (Math.min(now - previousTime, 50) / 1000) * this.#loop.rate * this.speed;
      previousTime = now;
    }
  }
}
