"""Real inputs for each model: some to calibrate on, and others, from other sources, to judge on."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from models import hub_file
from photos import CALIBRATION_PHOTOS, crops
from workloads import PIXELS

TEST_PHOTOS = ("chelsea", "retina", "coins", "brick", "clock", "grass", "moon", "gravel")
EVERYDAY = """The train to the coast leaves at seven, so pack tonight. She planted tomatoes along the south wall.
Why does bread go stale faster in the fridge? Our team lost in extra time. The bank raised its rate by half a point,
and mortgage lenders followed within days. Take two tablets with water after meals. I can't remember my password!
A grey heron stood in the shallows for an hour without moving. The museum is closed on Mondays. How far is Lisbon from
Madrid by road? He apologised, but nobody believed him. Heavy snow is expected above 900 metres. The battery lasts two
days and the screen is bright, though the camera disappoints. Stir in the flour a little at a time. Parliament will
vote on the bill next week. Thanks for your help. The children built a raft from old barrels and rope. Is this seat
taken? Copper conducts heat better than steel. The second movement is slow and rather sad. My order arrived broken and
I want a refund. They were married in 1962, in a village church that has since been pulled down. Turn left at the
lights. Bees find flowers by colour and by scent."""


def sentences(generator):
    """Everyday ones in turn with those of Python's reference manual."""
    everyday = re.split(r"(?<=[.?!]) ", " ".join(EVERYDAY.split()))
    manual = re.findall(r"(?<=\. )[A-Z][a-z ,]{30,300}\.", " ".join(" ".join(topics.values()).split()))
    manual = generator.permutation(sorted(set(manual))).tolist()
    return [text for pair in zip(everyday, manual, strict=False) for text in pair] + manual[len(everyday) :]


def token_feeds(texts, length):
    """BERT's inputs, padded. Each word becomes the longest pieces that the vocabulary has."""
    vocabulary = Path(hub_file("sentence-transformers/all-MiniLM-L6-v2", "vocab.txt")).read_text("utf-8")
    numbers = {piece: number for number, piece in enumerate(vocabulary.split("\n"))}
    for text in texts:
        pieces = ["[CLS]"]
        for word in re.findall(r"\w+|\S", text.lower()):
            mark = ""
            while word:
                size = max(size for size in range(1, len(word) + 1) if mark + word[:size] in numbers)
                pieces.append(mark + word[:size])
                word, mark = word[size:], "##"
        ids = np.zeros((1, length), np.int64)
        ids[0, : len(pieces) + 1] = [numbers[piece] for piece in (*pieces, "[SEP]")]
        yield {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": 0 * ids}


def with_writing(pixels, texts, generator):
    """Lines of text over a paled picture, [1, 3, height, width]. Half of the single lines are upside down."""
    image = Image.fromarray((pixels[0].transpose(1, 2, 0) * 0.4 + 150).astype(np.uint8))
    top = int(generator.integers(2, 10))
    while top < image.height - 36:
        size = int(generator.integers(18, 36))
        place, text = (int(generator.integers(image.width // 8)), top), texts[generator.integers(len(texts))]
        ImageDraw.Draw(image).text(place, text, (20, 20, 20), ImageFont.load_default(size))
        top += size * 3
    if image.height < 100 and generator.random() < 0.5:
        image = image.rotate(180)
    return np.asarray(image).transpose(2, 0, 1)[None]


def feeds_for(name, inputs, calibration_count, test_count):
    """The calibration samples, and the test samples."""
    generator = np.random.default_rng(0)
    texts = sentences(generator)
    if name == "minilm":
        feeds = list(token_feeds(texts[: calibration_count + test_count], inputs[0].shape[1]))
        return feeds[:calibration_count], feeds[calibration_count:]
    (tensor,) = inputs

    def pictures(photos, count, seed):
        if not name.startswith("ppocr"):
            return [{tensor.name: x} for x in crops(photos, count, tensor, *PIXELS[name], seed)]
        mean, std = (np.reshape(figure, (-1, 1, 1)) for figure in PIXELS[name])
        written = (with_writing(x, texts, generator) for x in crops(photos, count, tensor, 0, 1, seed))
        return [{tensor.name: np.ascontiguousarray((x - mean) / std, np.float32)} for x in written]

    return pictures(CALIBRATION_PHOTOS, calibration_count, 0), pictures(TEST_PHOTOS, test_count, 1)
