"""What the tests of the dataset explorer share."""

import mediakit as mk


def content(ds):
    return [(sample["key"], sample.get("caption")) for sample in ds]


def result(explorer):
    """Keys and captions, which the dataset and the code must agree on."""
    exec(explorer.code, scope := {"mk": mk, "ds": explorer.choice.explored})
    assert content(scope["clean"]) == content(explorer.dataset) and not explorer.alert.value
    return content(explorer.dataset)


def kept(explorer):
    return [key for key, _ in result(explorer)]


def shown(explorer):
    return [record.key for record in explorer.page.records]


def tiles(explorer):
    return [tile.record.key for tile in explorer.grid.tiles]
