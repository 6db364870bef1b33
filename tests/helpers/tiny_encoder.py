"""A real ONNX embedding model and tokenizer, small enough to build in a test. It knows which words mean the same."""

import json
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

SIZE = 16


def write_encoder(folder, synonyms, *, graph="model.onnx", seed=0, input_name="input_ids", pooled=False):
    """The words of each list in `synonyms` get almost the same vector. All other words get one small one."""
    chance, words, table = np.random.default_rng(seed), ["[UNK]"], [np.full(SIZE, 0.01)]
    for alike in synonyms:
        words += alike
        table += [*(chance.normal(size=SIZE) + 0.05 * chance.normal(size=(len(alike), SIZE)))]
    nodes = [helper.make_node("Gather", ["table", input_name], ["tokens"])]
    nodes += [helper.make_node("ReduceMean", ["tokens"], ["text"], axes=[1], keepdims=0)] * pooled
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, [1, "n"]) for name in (input_name, "attention_mask")
    ]
    output = helper.make_tensor_value_info("text" if pooled else "tokens", TensorProto.FLOAT, None)
    weights = numpy_helper.from_array(np.array(table, np.float32), "table")
    model = helper.make_model(
        helper.make_graph(nodes, "tiny", inputs, [output], [weights]),
        opset_imports=[helper.make_opsetid("", 13)],
        ir_version=8,
    )
    (path := Path(folder) / graph).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(words)}, "unk_token": "[UNK]"},
    }
    (Path(folder) / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)
