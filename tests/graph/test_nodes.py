from sonnx_q.graph.nodes import attributes_of, make_attributes
from sonnx_q.graph.source import Source
from tests.texts import parsed


def test_attributes_are_made_as_they_were_read():
    text = 'g() => (y) { y = Any<i = 1, f = 0.5, s = "a", k = [1, 2], t: type_proto = seq(float[2])>() }'
    [node] = Source(parsed(text)).model().graph
    made = make_attributes(attributes_of(node))
    assert [(a.name, a.type, a.value) for a in made] == [
        (a.name, a.type, a.value) for a in node.attributes.values()
    ]
