// Gradio supplies `element`, `props`, `watch` and `trigger`. It re-renders the template on each update; a shadow root persists.
const root = element.querySelector(".host").attachShadow({ mode: "open" });
root.innerHTML = markup;
const query = (selector) => root.querySelector(selector);
const [stage, canvas] = [query("#stage"), query("canvas")];
const context = canvas.getContext("2d");
const BRUSH_COLOR = [255, 59, 107];
const MIN_CROP_FRACTION = 0.05;
const state = { photo: null, editor: null, preview: null };
let dragStart = null;
let previousPoint = null;

async function loadMask(url) {
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  const pixels = context.getImageData(0, 0, canvas.width, canvas.height);
  for (let offset = 0; offset < pixels.data.length; offset += 4) pixels.data.set([...BRUSH_COLOR, pixels.data[offset]], offset);
  context.putImageData(pixels, 0, 0);
}

function showCrop(crop) {
  const [left, top, right, bottom] = (crop || [0, 0, 1, 1]).map((fraction) => 100 * fraction);
  Object.assign(query("#crop").style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
}

function resetEditor() {
  const [width, height] = state.photo.size;
  Object.assign(canvas, { width, height }); // also clears the canvas and resets its context
  query("#erase").checked = false;
  query("#hint").textContent = state.editor.hint;
  showCrop(state.editor.crop);
  if (state.editor.mask) loadMask(state.editor.mask);
}

const isCropping = () => Boolean(state.editor?.painting);

function render() {
  const { photo, editor, preview } = state;
  const image = editor?.painting || photo;
  const hasPreview = Boolean(photo && preview?.url && !isCropping());
  stage.hidden = !image;
  query("#placeholder").hidden = Boolean(image);
  query("#before").hidden = query("#divider").hidden = !hasPreview;
  query("#compare-toolbar").hidden = !photo || !preview;
  query("#compare-toolbar label").hidden = Boolean(editor);
  query("#edit-toolbar").hidden = !editor;
  query("#crop").hidden = !isCropping();
  for (const each of root.querySelectorAll("canvas, .brush-option")) each.hidden = !editor || isCropping();
  stage.classList.toggle("editing", Boolean(editor));
  query("#message").hidden = !photo || !preview || Boolean(preview.url);
  query(preview?.url ? "#status" : "#message").textContent = preview?.status;
  query(preview?.url ? "#message" : "#status").textContent = "";
  if (!image) return;
  const [width, height] = image.size;
  Object.assign(stage.style, { aspectRatio: `${width} / ${height}`, width: `min(100%, var(--max-height) * ${width / height})` });
  for (const [selector, url] of [["#before", image.url], ["#after", hasPreview ? preview.url : image.url]]) {
    if (query(selector).getAttribute("src") !== url) query(selector).src = url;
  }
}

function applyUpdate() {
  const update = props.value;
  if ("photo" in update) {
    const isNewEditor = update.editor && String(update.editor.target) !== String(state.editor?.target);
    if (state.preview && update.photo?.url !== state.photo?.url) state.preview = { id: (state.preview.id | 1) + 1, status: "Painting…" };
    Object.assign(state, { photo: update.photo, editor: update.editor });
    if (isNewEditor) resetEditor();
  }
  if (update.preview && update.preview.id >= (state.preview?.id ?? 0)) state.preview = update.preview;
  render();
}
watch("value", applyUpdate);
applyUpdate();

function setSplit(percent) {
  query("#split").value = percent;
  stage.style.setProperty("--split", `${query("#split").value}%`);
}

// Returns the pointer position as fractions of the image.
function getPoint(event) {
  const box = stage.getBoundingClientRect();
  return [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height];
}

function getCrop(event) {
  const [first, second] = [dragStart, getPoint(event)];
  const corners = [Math.min, Math.max].flatMap((select) => [0, 1].map((axis) => select(first[axis], second[axis])));
  return corners.map((fraction) => Number(Math.min(1, Math.max(0, fraction)).toFixed(2)));
}

function handleDrag(event) {
  const [x, y] = getPoint(event);
  if (!state.editor) return setSplit(100 * x);
  if (isCropping()) return showCrop(getCrop(event));
  const point = [x * canvas.width, y * canvas.height];
  const lineWidth = (query("#size").value * Math.max(canvas.width, canvas.height)) / 100;
  const globalCompositeOperation = query("#erase").checked ? "destination-out" : "source-over";
  Object.assign(context, { lineWidth, globalCompositeOperation, lineCap: "round", strokeStyle: `rgb(${BRUSH_COLOR})`, filter: `blur(${lineWidth / 8}px)` });
  context.beginPath();
  context.moveTo(...(previousPoint || point));
  context.lineTo(point[0] + 0.01, point[1]);
  context.stroke();
  previousPoint = point;
}

function sendEdit(crop) {
  showCrop(crop);
  trigger("edit", { target: state.editor.target, crop, mask: isCropping() ? null : canvas.toDataURL() });
}

stage.onpointerdown = (event) => {
  stage.setPointerCapture(event.pointerId);
  [dragStart, previousPoint] = [getPoint(event), null];
  handleDrag(event);
};
stage.onpointermove = (event) => stage.hasPointerCapture(event.pointerId) && handleDrag(event);
stage.onlostpointercapture = (event) => {
  if (!state.editor) return;
  const [left, top, right, bottom] = getCrop(event);
  if (isCropping() && Math.min(right - left, bottom - top) < MIN_CROP_FRACTION) showCrop(state.editor.crop);
  else sendEdit([left, top, right, bottom]);
};
query("#split").oninput = (event) => setSplit(event.target.value);
query("#clear").onclick = () => {
  context.clearRect(0, 0, canvas.width, canvas.height);
  sendEdit(null);
};

const getFileInput = () => element.closest(".viewer-column").querySelector("input[type=file]");
query("#placeholder").onclick = () => getFileInput().click();
query(".frame").ondragover = (event) => event.preventDefault();
query(".frame").ondrop = (event) => {
  event.preventDefault();
  getFileInput().files = event.dataTransfer.files;
  getFileInput().dispatchEvent(new Event("change", { bubbles: true }));
};
