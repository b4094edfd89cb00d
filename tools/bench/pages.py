"""Generated document pages and questions, to send to real engines."""

import base64
import secrets
from io import BytesIO
from random import Random

from PIL import Image, ImageDraw, ImageFont

PAGE_SIZE = (1000, 1288)
_MARGIN = 80
_VOCABULARY = (
    "account annual balance budget contract cost customer delivery estimate forecast growth "
    "invoice margin market order payment period price product quarter region report revenue "
    "sales service stock supplier tax total volume and by for from in of the to with"
)
_TOPICS = (
    *("Sales", "Costs", "Taxes", "Prices", "Orders", "Margins", "Regions", "Budgets"),
    *("Payments", "Invoices", "Contracts", "Deliveries", "Forecasts", "Volumes", "Growth"),
)


def page_png(seed: int) -> bytes:
    """A report with a title, a bar chart and paragraphs. Each seed gives a page of its own."""
    rng, words = Random(seed), _VOCABULARY.split()
    width, height = PAGE_SIZE
    page = Image.new("RGB", PAGE_SIZE, "white")
    draw = ImageDraw.Draw(page)
    draw.text((_MARGIN, _MARGIN), f"Report {seed}", "black", ImageFont.load_default(48))

    colour = (rng.randrange(200), rng.randrange(200), rng.randrange(200))
    for left in range(_MARGIN, width - _MARGIN, 105):
        draw.rectangle((left, rng.randrange(180, 440), left + 80, 480), colour)

    font = ImageFont.load_default(20)
    for line, top in enumerate(range(540, height - _MARGIN, 30), start=1):
        if line % 6:
            draw.text((_MARGIN, top), " ".join(rng.choices(words, k=11)), "black", font)

    file = BytesIO()
    page.save(file, "PNG")
    return file.getvalue()


def page_url(seed: int) -> str:
    return "data:image/png;base64," + base64.b64encode(page_png(seed)).decode()


def new_page_url() -> str:
    """One that no cache holds, from this run or an earlier one."""
    return page_url(secrets.randbits(48))


def question(number: int) -> str:
    """Questions differ from their first word, so that a prefix cache holds little of them."""
    return f"{_TOPICS[number % len(_TOPICS)]} in week {number}: what should I know?"
