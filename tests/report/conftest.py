import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from pseudosig_cli import api
from pseudosig_cli.data import cache
from pseudosig_cli.data.io import sources

SMALL_SETTINGS = {"backbone_options.features": 16, "backbone_options.layers": 1, "first_epochs": 2, "episode_epochs": 1}


class Page(HTMLParser):
    """The text, images and cards of a report."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.links = []
        self.images = {}
        self.cards = {}
        self.text_nodes = []
        self.section = self.card = None
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join("".join(self.text_nodes).split())

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.add(tag)
        self.links += [attrs[name] for name in ("src", "href") if name in attrs]
        if tag == "img":
            self.images[attrs["alt"]] = ElementTree.fromstring(base64.b64decode(attrs["src"].partition(",")[2]))
        elif tag == "section":
            self.section = self.cards.setdefault(attrs["id"], [])
        elif tag == "article":
            self.section.append(card := [])
            self.card = card

    def handle_endtag(self, tag):
        if tag == "article":
            self.card = None

    def handle_data(self, data):
        self.text_nodes.append(data)
        if self.card is not None and data.strip():
            self.card.append(data.strip())

    def get_plot_texts(self, title):
        """Return the text elements of a plot, or None if the page lacks it."""
        image = self.images.get(f"Plot: {title}")
        return None if image is None else [text.text for text in image.findall(".//{*}text")]


@pytest.fixture(scope="session")
def parse_page():
    return Page


@pytest.fixture(scope="session")
def qm9_sample(private_cache):
    return sources.load_molecules("qm9-sample")


@pytest.fixture(scope="session")
def settings(qm9_sample, tmp_path_factory):
    """A minimal run with every stage: 20 test molecules, 50 labels and a pool of 50."""
    labeled = tmp_path_factory.mktemp("data") / "labeled.h5"
    cache.write(labeled, qm9_sample.take(list(range(120))))
    return {
        **SMALL_SETTINGS,
        "labeled": str(labeled),
        "test": 1 / 6,
        "label_fraction": 0.5,
        "recipe": "paper",
        "episodes": 2,
    }


@pytest.fixture(scope="session")
def run(settings, tmp_path_factory):
    return api.train(tmp_path_factory.mktemp("runs") / "paper", **settings)
