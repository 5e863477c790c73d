"""Made-up files and tiny models, in place of what the guides and examples download."""

from pathlib import Path

import numpy as np
import transformers
from PIL import Image

from tests.support import stripe_images

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very"]


def stand_in_for_sst2(monkeypatch):
    lines = [
        f"{'very ' * (number % 5)}{WORDS[5 + number % 2]}\t{number % 2}" for number in range(40)
    ]
    for name in ("train.tsv", "dev.tsv"):
        Path(name).write_text("\n".join(lines))
    config = transformers.DistilBertConfig(
        vocab_size=8, dim=16, hidden_dim=128, n_heads=2, n_layers=2
    )
    model = transformers.DistilBertForSequenceClassification(config)
    tokenizer = transformers.DistilBertTokenizer({word: at for at, word in enumerate(WORDS)})
    # transformers copies a saved folder's code there.
    cache = str(Path("modules").absolute())
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)
    stand_ins = {"AutoModelForSequenceClassification": model, "AutoTokenizer": tokenizer}
    for kind, tiny in stand_ins.items():
        real = getattr(transformers, kind).from_pretrained

        def load(name, tiny=tiny, real=real, **options):
            return real(name, **options) if "/" not in name else tiny

        monkeypatch.setattr(getattr(transformers, kind), "from_pretrained", load)
    return model


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def chat_model(folder):
    vocabulary = {word: at for at, word in enumerate([*WORDS[:7], "<"])}
    tokenizer = transformers.BertTokenizer(
        vocabulary, model_input_names=["input_ids", "attention_mask"]
    )
    tokenizer.chat_template = "bad good < {{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    llama().save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def write_masks(*splits):
    for number, pixels in enumerate(stripe_images(4)[0]):
        mask = np.where(pixels[..., 0] > 120, 3, 7).astype(np.uint8)
        mask[0, 0] = 11
        for split in splits:
            for kind, content in (("images", pixels), ("masks", mask)):
                Path(split, kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(content).save(f"{split}/{kind}/{number}.png")


def sentence_transformer():
    from sentence_transformers import SentenceTransformer

    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=3, **sizes)
    transformers.BertModel(config).save_pretrained("encoder")
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)})
    tokenizer.save_pretrained("encoder")
    return SentenceTransformer("encoder")


def write_squares(file):
    """Sixteen pictures of a white square each, as a YOLO data set that `file` describes."""
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    for number in range(16):
        left, top = 4 * (number % 4), 4 * (number // 4)
        picture = Image.new("RGB", (32, 32))
        picture.paste("white", (left, top, left + 16, top + 16))
        picture.save(f"images/{number}.png")
        Path(f"labels/{number}.txt").write_text(f"0 {(left + 8) / 32} {(top + 8) / 32} 0.5 0.5")
    Path(file).write_text(f"path: {Path.cwd()}\ntrain: images\nval: images\nnames: [square]")
