import random
from array import array

import msgspec
import pytest

from rollout_farm.engines import wire


@pytest.mark.parametrize("seed", range(5))
def test_a_speller_writes_what_an_encoder_does_whatever_it_wrote_before(seed):
    draw, encoder, ids = random.Random(seed), wire.RequestEncoder(), [1]
    for _ in range(200):
        ids += [draw.randrange(10 ** draw.randint(1, 6)) for _ in range(draw.randrange(4))]
        match draw.randrange(8):
            case 0:
                ids[draw.randrange(len(ids))] += 1
            case 1:
                del ids[draw.randint(1, len(ids)) :]
        rest = wire.Params(stop=["[", "]"], seed=draw.randrange(9)), draw.choice([None, "a[b"])
        assert encoder.encode(wire.Request(array("i", ids), *rest)) == msgspec.json.encode(wire.Request(ids, *rest))
