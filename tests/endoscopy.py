"""Made-up endoscope frames: a picture darkened and reddened, with glints, white patches, a black border and text."""

import io

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

COLOURS = [(255, 255, 255), (225, 225, 225), (255, 255, 0), (0, 255, 0), (0, 255, 255)]
ON_BLACK = [*COLOURS, (255, 60, 60), (90, 130, 255), (170, 170, 170)]
LINES = ["ID: {0}", "{1:02}/{2:02}/2019", "{1:02}:{2:02}:37", "Name: Wang Ying", "Sex: F  Age: {2}", "GIF-H{2}0"]
LINES += ["Eh:A{1} Cm:1", "Comment: biopsy", "SCV: {2}", "Physician", "D.O.B. 19{2:02}", "Antrum, lesser curve"]


def frame(tissue, seed, fonts=(None,), lines=4):
    """A JPEG-compressed 512×640 RGB frame, and the ink of its text: 1 on the border, 2 over the tissue."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:512, :512]
    light = 1.1 - 0.75 * np.hypot(y - rng.uniform(100, 400), x - rng.uniform(100, 400)) / 450
    view = tissue * light[..., None] * [1, rng.uniform(0.45, 0.7), rng.uniform(0.35, 0.55)]
    patch, glints = np.zeros((2, 512, 512), np.float32)
    cv2.ellipse(patch, rng.integers(80, 430, 2), rng.integers(15, 60, 2), rng.uniform(0, 180), 0, 360, 0.8, -1)
    for centre in rng.integers(40, 470, (5, 2)):
        for spot in rng.normal(centre, rng.uniform(8, 30, 2), (rng.integers(3, 25), 2)).astype(int):
            cv2.ellipse(glints, spot, (rng.integers(1, 9), rng.integers(1, 4)), rng.uniform(0, 180), 0, 360, 1, -1)
    for white, blur in ((patch, 4), (glints, 0.7)):
        view += cv2.GaussianBlur(white, (0, 0), blur)[..., None] * (255 - view)
    inside = np.pad(abs(y - 256) + abs(x - 256) < 430, ((0, 0), (128, 0)))
    canvas = np.where(inside[..., None], np.pad(view, ((0, 0), (128, 0), (0, 0))), rng.integers(0, 20))
    ink = np.zeros((512, 640), np.uint8)
    for number, row in enumerate(rng.permutation(12)[: 2 * lines]):
        path, size, on_black = fonts[rng.integers(len(fonts))], int(rng.integers(12, 27)), number % 2
        layer = Image.new("L", (640, 512))
        pen = ImageDraw.Draw(layer)
        pen.fontmode = "L" if rng.random() < 0.7 else "1"
        pen.text(
            (6 if on_black else rng.integers(150, 420), 12 + 41 * row),
            rng.choice(LINES).format(rng.integers(1e7), rng.integers(1, 13), rng.integers(10, 29)),
            255,
            ImageFont.truetype(path, size) if path else ImageFont.load_default(size),
        )
        cover = np.asarray(layer) / 255
        canvas += cover[..., None] * (rng.choice(ON_BLACK if on_black else COLOURS) - canvas)
        ink[cover > 0.5] = 1 + inside[cover > 0.5]
    file = io.BytesIO()
    Image.fromarray(canvas.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=int(rng.integers(70, 96)))
    return np.asarray(Image.open(file)), ink


def scores(found, ink):
    """Pixels: found and all of the ink on the border, then over the tissue; found over 6 pixels from ink, and all."""
    far = cv2.dilate(ink, np.ones((13, 13), np.uint8)) == 0
    return np.array([[found[where].sum(), where.sum()] for where in (ink == 1, ink == 2, far)])


def held_out(data):
    """The text finder's thresholds were chosen on the first 24 pictures, with DejaVu fonts. These are the others."""
    paths = sorted((data / "epithelium/images").iterdir())[24:]
    return [cv2.imread(str(path))[..., ::-1] for path in paths]
