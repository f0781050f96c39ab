for (const player of document.querySelectorAll(".player")) {
  const { delay, frames } = JSON.parse(player.querySelector("script").textContent);
  const [button, slider, caption] = player.querySelector("figcaption").children;
  const [image, ...contours] = player.querySelector("svg").children;
  const cursors = [...player.closest(".view").querySelectorAll(".chart")].map(
    (chart) => [chart.querySelector(".cursor"), chart.dataset.frames.split(" ")],
  );
  let timer = null;

  const showFrame = (index) => {
    const [frame, [imageUrl, ...paths]] = frames[index];
    image.setAttribute("href", imageUrl);
    contours.forEach((contour, i) => contour.setAttribute("d", paths[i]));
    for (const [cursor, xByFrame] of cursors) cursor.setAttribute("transform", `translate(${xByFrame[frame]})`);
    slider.value = index;
    caption.value = frame;
  };
  const setPlaying = (isPlaying) => {
    clearInterval(timer);
    timer = isPlaying ? setInterval(() => showFrame((slider.valueAsNumber + 1) % frames.length), delay) : null;
    button.textContent = isPlaying ? "Pause" : "Play";
  };

  button.onclick = () => setPlaying(timer === null);
  slider.oninput = () => {
    setPlaying(false);
    showFrame(slider.valueAsNumber);
  };
  showFrame(0);
  setPlaying(!matchMedia("(prefers-reduced-motion: reduce)").matches);
}
