"""Our Fetch and Produce against aiokafka's schemas, in every version that we speak."""

from io import BytesIO

import pytest
from aiokafka.errors import IncompatibleBrokerVersion
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.produce import ProduceRequest

from stream_app.runtime.kafka.wire.messages import Fetch, Produce

CORRELATION = 2**31 - 1


def sent(request):
    return request.build_request_header(correlation_id=CORRELATION, client_id="é").encode() + request.encode()


def received(request, response):
    buffer = BytesIO(CORRELATION.to_bytes(4) + response.encode())
    assert request.parse_response_header(buffer).correlation_id == CORRELATION
    return request.RESPONSE_TYPE.decode(buffer)


@pytest.mark.parametrize("newest", range(4, 18))
def test_fetch(newest):
    versions = {1: (0, newest)}
    asked = [("a", [(3, 2**40, 900), (0, 5, 900)]), ("bb", [(1, 0, 900)]), ("a", [(1, 7, 900)])]
    theirs = FetchRequest(250, 1, 4_000, 1, asked).prepare(versions)
    positions = {(topic, number): at for topic, parts in asked for number, at, _ in parts}
    ours = Fetch(positions, 250, 4_000, 900).prepare(versions)
    assert sent(ours) == sent(theirs)

    def part(number, code, aborted, data):
        return number, code, 2**41, 11, *[12] * (newest >= 5), aborted, *[-1] * (newest >= 11), data

    topics = [("a", [part(3, 0, [(8, 9), (2**40, 1)], b"one"), part(0, 6, None, None)]), ("bb", [])]
    topics.append(("a", [part(1, 0, [], b"two")]))
    assert received(ours, theirs.RESPONSE_TYPE(30, *[0, 0] * (newest >= 7), topics)) == (
        30,
        [
            (("a", 3), 0, 2**41, [(8, 9), (2**40, 1)], b"one"),
            (("a", 0), 6, 2**41, [], b""),
            (("a", 1), 0, 2**41, [], b"two"),
        ],
    )


@pytest.mark.parametrize("newest", range(3, 13))
def test_produce(newest):
    versions, topics = {0: (0, newest)}, [("a", [(0, b"one"), (3, b"two")]), ("b", [(1, b"")])]
    theirs = ProduceRequest(None, -1, 1_500, topics).prepare(versions)
    ours = Produce({("b", 1): b"", ("a", 3): b"two", ("a", 0): b"one"}, 1_500).prepare(versions)
    assert sent(ours) == sent(theirs)

    start = [4] * (newest >= 5)
    answers = [("a", [(0, 0, 2**40, 77, *start), (3, 6, -1, -1, *start)]), ("b", [(1, 0, 5, -1, *start)])]
    assert received(ours, theirs.RESPONSE_TYPE(answers, 30)) == (
        30,
        [(("a", 0), 0, 2**40, 77), (("a", 3), 6, -1, -1), (("b", 1), 0, 5, -1)],
    )


@pytest.mark.parametrize("versions", [{}, {1: (0, 3)}, {1: (12, 20)}])
def test_a_broker_with_no_version_in_common_is_named_as_such(versions):
    with pytest.raises(IncompatibleBrokerVersion, match="of Fetch"):
        Fetch({}, 0, 0, 0).prepare(versions)
