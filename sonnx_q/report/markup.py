"""HTML and SVG as a tree, so that whatever is put into it stays text."""

from xml.etree.ElementTree import Element

from sonnx_q.report.text import printable


def tag(name: str, /, *content: Element | str, **attributes: str | float) -> Element:
    """`class_` is the attribute class, and `text_anchor` is text-anchor."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(key.strip("_").replace("_", "-"), value if isinstance(value, str) else f"{value:.5g}")
    for item in content:
        if isinstance(item, Element):
            element.append(item)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(item)
        else:
            element.text = (element.text or "") + printable(item)
    return element
