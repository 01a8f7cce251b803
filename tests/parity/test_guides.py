"""Models written as Keras's guides write them are split, and train as on one device."""

from dataclasses import replace

import pytest

import tfdist
from tests.parity.oracle import assert_parity
from tests.support import ON_TENSORFLOW

if ON_TENSORFLOW:  # their own steps use tf.GradientTape
    from tests.parity.guides import GUIDES

    CORE = ["distiller"]
    BEYOND = [pytest.param(n, marks=pytest.mark.beyond_core) for n in GUIDES if n not in CORE]

    @pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
    @pytest.mark.parametrize("name", CORE + BEYOND)
    def test_nine_tenths_of_the_work_are_split_and_the_model_is_the_same(name, engine):
        def build():
            model = GUIDES[name].build()
            if engine.is_bridged:  # its random layers draw what they do under XLA
                model.jit_compile = model.supports_jit
            # On one device, XLA would make the random layers draw other values.
            model.supports_jit &= engine.replicas > 1
            return model

        case = replace(GUIDES[name], build=build, name=f"guide {name}{' XLA' * engine.is_bridged}")
        if engine.always_xla and name == "SimCLR":  # XLA has no kernel that warps an image
            code = "mesh-uncompilable" if engine.is_bridged else "tpu-uncompilable-op"
            with pytest.raises(tfdist.TfdistError, match=f"RandomTranslation.*{code}"):
                assert_parity(case, engine)
            return
        plan = assert_parity(case, engine)
        assert plan.split_share >= 0.9 or engine.replicas == 1, plan
