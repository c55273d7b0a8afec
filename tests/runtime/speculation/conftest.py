import functools

import pytest

from tests.checkpoints import edit_config
from tests.runtime.speculation import drafters
from tests.runtime.speculation.vocabularies import give_another_vocabulary


@pytest.fixture(scope="session")
def setup(tiny, tmp_path_factory):
    """A target's folder and a `speculative_config`, by name."""

    @functools.cache
    def make(name):
        folder, method = tmp_path_factory.mktemp(name), name.removesuffix("-speculators")
        if name == "mtp":
            return drafters.save_with_prediction_layer(folder), {"method": name}
        if name.startswith("mtp-qwen"):
            return drafters.save_with_qwen_head(name[4:], folder), {"method": "mtp"}
        if name.startswith("mtp-"):
            return drafters.save_with_prediction_layer(folder, name[4:]), {"method": "mtp"}
        if method == "peagle":
            model = drafters.save_peagle(folder, speculators=name != method)
            return tiny, {"method": "eagle3", "model": model, "parallel_drafting": True}
        if name in ("pard", "other-vocabulary", "pard-other-vocabulary"):
            config = {"method": "draft_model", "model": drafters.save_relative(tiny, folder)}
            if name.endswith("other-vocabulary"):
                give_another_vocabulary(folder)
                config["use_heterogeneous_vocab"] = True
            if name.startswith("pard"):
                edit_config(folder, pard_token=drafters.MASK_TOKEN, spd_type="pard")
                config["parallel_drafting"] = True
            return tiny, config
        fields = {
            "ngram": lambda: {"prompt_lookup_min": 1, "prompt_lookup_max": 3},
            "suffix": dict,
            "custom_class": lambda: {"model": "tests.runtime.speculation.drafters.Repeat"},
            "draft_model": lambda: {"model": drafters.save_relative(tiny, folder)},
            "eagle": lambda: {"model": drafters.save_eagle(tiny, folder)},
            "eagle3": lambda: {"model": drafters.save_eagle3(folder, speculators=name != method)},
        }
        return tiny, {"method": method} | fields[method]()

    return make
