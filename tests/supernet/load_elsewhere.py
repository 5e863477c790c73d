"""Loads each folder in the working directory as a user without CafeNet would, and saves it anew."""

import pickle
import sys
from pathlib import Path

import torch
import transformers
from sentence_transformers import SentenceTransformer

sys.modules.update(dict.fromkeys(["cafenet", "supernet", "search", "flops"]))


def answers(model, inputs):
    found = [model(**inputs).logits]
    if model.can_generate():
        prompt = {key: each for key, each in inputs.items() if key != "decoder_input_ids"}
        found.append(model.generate(**prompt, min_new_tokens=3, max_new_tokens=3, use_cache=True))
    return found


def loaded(auto_class, folder):
    if auto_class == "SentenceTransformer":
        return SentenceTransformer(folder, trust_remote_code=True)
    return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=True)


found = {}
for folder, (auto_class, inputs) in torch.load("cases.pt").items():
    if (pickled := Path(f"{folder}.pickle")).exists():
        pickle.loads(pickle.dumps(pickle.loads(pickled.read_bytes()))).save_pretrained(folder)
    first = loaded(auto_class, folder)
    first.save_pretrained(f"{folder}-again")
    found[folder] = [
        [model.encode(inputs, convert_to_tensor=True)]
        if auto_class == "SentenceTransformer"
        else answers(model, inputs)
        for model in (first, loaded(auto_class, f"{folder}-again"))
    ]
torch.save(found, "found.pt")
