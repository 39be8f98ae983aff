import shutil

import pytest
import torch
from transformers import AutoTokenizer, T5Config, T5EncoderModel

from sfumato import SfumatoError
from sfumato.device import Runtime
from sfumato.encoders.t5 import TextConfig, TextEncoder, get_text_width
from sfumato.hub import download_file

CPU = Runtime(torch.device("cpu"))


def assert_matches_transformers(config, network, texts):
    tokenizer = AutoTokenizer.from_pretrained(config.encoder)
    for text, actual in zip(texts, TextEncoder(config, CPU).encode(texts), strict=True):
        inputs = tokenizer(text, truncation=True, max_length=config.tokens, return_tensors="pt")
        torch.testing.assert_close(actual, network(**inputs).last_hidden_state[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("variant", "shard_size"), [("relu", "1GB"), ("gated-gelu", "1GB"), ("gated-silu", "2KB")])
def test_each_t5_variant_matches_transformers_in_a_padded_batch(paint_fixtures, tmp_path, variant, shard_size):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "d_model": 24, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 3}
    network = T5EncoderModel(T5Config(**sizes, feed_forward_proj=variant)).eval()
    network.save_pretrained(tmp_path, max_shard_size=shard_size)
    for path in (paint_fixtures / "t5").glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    config = TextConfig(str(tmp_path), 150)
    assert get_text_width(config) == 24
    assert_matches_transformers(config, network, ["a harbour at dusk, with boats " * 20, "snow"])


def test_t5_small_matches_transformers():
    network = T5EncoderModel.from_pretrained(TextConfig().encoder)
    assert_matches_transformers(TextConfig(), network, ["Cézanne's 12\" canvas: apples & pears (1890) 港", "snow"])


def test_folding_ignores_case_accents_and_spacing():
    first, second = TextEncoder(TextConfig(fold=True), CPU).tokenize([" CÉZANNE\u2019s\u00a0 pear", "cezanne's pear"])
    assert first == second


def test_other_model_type_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(SfumatoError, match="not a T5"):
        get_text_width(TextConfig(str(tmp_path)))


def test_sentencepiece_vocabulary_gives_the_same_tokens(tmp_path):
    for name in ("spiece.model", "config.json"):
        shutil.copy(download_file(TextConfig().encoder, name), tmp_path / name)
    expected, actual = (TextEncoder(config, CPU) for config in (TextConfig(), TextConfig(str(tmp_path))))
    assert actual.tokenize(["poplars by a river"]) == expected.tokenize(["poplars by a river"])
