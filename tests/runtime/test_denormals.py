import subprocess
import sys

import numpy as np
import pytest

from ortdata import Trainer, optim
from ortdata._runtime import session as _session
from ortdata._system import is_x86
from tests.models import linear

on_x86 = pytest.mark.skipif(not is_x86(), reason="On Arm the runtime's operators cannot flush")

TINY = np.finfo(np.float32).tiny


@pytest.mark.parametrize("threads", [1, 2])
def test_weights_decay_to_zero_and_not_to_denormals(threads):
    optimizer = optim.SGD(0.75, weight_decay=1)
    trainer = Trainer(linear(np.full((600, 500), 2 * TINY)), optimizer=optimizer, threads=threads)
    trainer.step(np.zeros((1, 600)), np.zeros((1, 500)))
    assert not trainer.get_parameters()["w"].any()


@on_x86
def test_the_pool_is_told_to_flush_since_a_busy_machine_may_give_it_no_work():
    session = _session.Session(linear(np.ones((2, 1))).SerializeToString(), threads=2)
    options = session.native.get_session_options()
    assert options.get_session_config_entry("session.set_denormal_as_zero") == "1"


def test_the_first_session_of_a_process_leaves_its_arithmetic_alone():
    program = (
        "import sys; from ortdata._runtime import Session\n"
        "Session(sys.stdin.buffer.read(), threads=2)\n"
        "assert sys.float_info.min / 2 * 2 == sys.float_info.min"
    )
    model = linear(np.ones((2, 1))).SerializeToString()
    subprocess.run([sys.executable, "-c", program], input=model, check=True)


def test_the_callers_arithmetic_is_left_alone_even_after_an_error():
    def batches():
        for _ in range(2):
            assert TINY / 2 > 0
            yield np.ones((1, 2)), np.ones((1, 1))

    trainer = Trainer(linear(np.ones((2, 1), np.float32)), threads=2)
    trainer.fit(batches())
    with pytest.raises(ValueError, match="shape"):
        trainer.predict(np.ones((1, 3)))
    assert TINY / 2 > 0


@pytest.mark.parametrize("threads", [1, 2])
def test_denormal_inputs_count_as_zero_on_every_thread(threads):
    trainer = Trainer(linear(np.full((300, 300), 1e30, np.float32)), threads=threads)
    assert not trainer.predict(np.full((200, 300), 1e-40, np.float32)).any()
