import pytest

from tests.support.programs import give_up
from tools.kafka import compatibility
from tools.kafka.local import KafkaUnavailable


@pytest.mark.long
@pytest.mark.parametrize("release", ["2.8.2", "3.6.2"])
def test_a_worker_and_every_command_work_on_an_old_kafka(release, tmp_path):
    try:
        broker = compatibility.broker_of(release)
    except KafkaUnavailable as error:
        give_up(str(error))
    with broker:
        compatibility.check(broker.address, tmp_path)
