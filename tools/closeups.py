"""Add close-ups to a directory of paintings, for training `paint`.

    python tools/closeups.py PAINTINGS

A small model learns faces only where they are large and always at the same position, so portraits are cropped to head
and shoulders. Still lifes and towns are rare, so each gives a few squares. The crops go to PAINTINGS/closeups with
their paintings' captions, and training finds them there. This needs the face detector that OpenCV 5 dropped:
pip install "opencv-python-headless<5".
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

from sfumato.data.captions import CaptionConfig, get_caption, get_genre, read_captioned_images
from sfumato.data.crops import read_training_image

CROP_SIZE = 256
TYPICAL_ASPECT = 1.25  # a usual portrait's height over its width, and the reverse for other paintings
SQUARE_COUNTS = {"still life": 3, "cityscape": 2}
HEAD_CROP_SCALES = (2.1, 2.4)  # a crop's side, in face widths
FACE_OFFSET = 0.42  # from the crop's top to the face's centre
MAX_OVERHANG = 0.15  # of a crop's side; the edge's pixels are replicated to fill it
MIN_FACE_SIZE = 40  # pixels


def restore_aspect(image: Image.Image, is_portrait: bool) -> Image.Image:
    x_scale, y_scale = (1, TYPICAL_ASPECT) if is_portrait else (TYPICAL_ASPECT, 1)
    return image.resize((round(image.width * x_scale), round(image.height * y_scale)), Image.Resampling.LANCZOS)


def crop_squares(image: Image.Image, count: int) -> list[Image.Image]:
    positions = np.linspace(0.1, 0.9, count)
    return [ImageOps.fit(image, (CROP_SIZE, CROP_SIZE), Image.Resampling.LANCZOS, 0.02, (x, x)) for x in positions]


def crop_heads(image: Image.Image, detector: "cv2.CascadeClassifier") -> list[Image.Image]:
    boxes, neighbor_counts = detector.detectMultiScale2(
        np.asarray(image.convert("L")), 1.13, 3, minSize=(MIN_FACE_SIZE,) * 2
    )
    if not len(boxes):
        return []
    left, top, width, _ = boxes[np.argmax(neighbor_counts)]
    if top + width / 2 > 0.6 * image.height:  # lower detections are mostly drapery and hands
        return []
    crops = []
    for side in (scale * width for scale in HEAD_CROP_SCALES):
        x, y = left + (width - side) / 2, top + width / 2 - FACE_OFFSET * side
        if max(-x, -y, x + side - image.width, y + side - image.height) <= MAX_OVERHANG * side:
            transform = np.array([[1, 0, -x], [0, 1, -y]]) * CROP_SIZE / side
            pixels = cv2.warpAffine(
                np.asarray(image), transform, (CROP_SIZE, CROP_SIZE), None, cv2.INTER_CUBIC, cv2.BORDER_REPLICATE
            )
            crops.append(Image.fromarray(pixels))
    return crops


def write_closeups(paintings: Path) -> None:
    config, output_directory = CaptionConfig(), paintings / "closeups"
    detector = cv2.CascadeClassifier(cv2.data.haarcascades + "haarcascade_frontalface_alt2.xml")
    records = read_captioned_images(paintings, "train", config)
    output_directory.mkdir()
    with (output_directory / "metadata.jsonl").open("w", encoding="utf-8") as table:
        for image_index, (path, record) in enumerate(tqdm(records.items(), disable=None)):
            is_portrait = "portrait" in get_genre(record) + get_caption(record, config).lower()
            if not (is_portrait or get_genre(record) in SQUARE_COUNTS):
                continue
            image = read_training_image(path)
            if record.pop("squashed", "").lower() == "true":
                image = restore_aspect(image, is_portrait)
            image.thumbnail((2 * CROP_SIZE, 2 * CROP_SIZE), Image.Resampling.LANCZOS)
            crops = (
                crop_heads(image, detector) if is_portrait else crop_squares(image, SQUARE_COUNTS[get_genre(record)])
            )
            for crop_index, crop in enumerate(crops):
                crop.save(output_directory / (name := f"{image_index}-{crop_index}.jpg"), quality=95)
                print(json.dumps(record | {"file_name": name}), file=table)


if __name__ == "__main__":
    write_closeups(Path(sys.argv[1]))
