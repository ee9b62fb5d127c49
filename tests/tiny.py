"""Tiny random models and tokenizers that need no download, and a plain-logits loop to check them by."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

BOS = "<|endoftext|>"
_WORDS = """the a penguin fridge model text long short reads writes and but river stone café naïve 世界 🐧
of in under over quickly slowly seven 42 light window token figure cold warm north"""


def prose(words, seed=0):
    """Random words, with a few line breaks and characters of two to four bytes."""
    choices = [*_WORDS.split(), "end.", "stop.\n"]
    picks = torch.randint(len(choices), (words,), generator=torch.Generator().manual_seed(seed))
    return " ".join(choices[pick] for pick in picks.tolist())


def tokenizer(size=320, adds_bos=False):
    """Byte-level BPE, like GPT-2's. Token 0 is both BOS and EOS."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[BOS], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([prose(2000)], trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=BOS)


def tokenizer_adding(template, **roles):
    """With two more special tokens, <A> and <B>, and this rule for adding them."""
    backend = tokenizer(300).backend_tokenizer
    backend.add_special_tokens(["<A>", "<B>"])
    special = [(token, backend.token_to_id(token)) for token in (BOS, "<A>", "<B>")]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=BOS, **roles)


def tokenizer_with_space_first():
    """As SentencePiece: a space is put before a text, but not after a special token within it."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    special = ["<s>", "</s>", "<unk>"]
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=special, show_progress=False)
    backend.train_from_iterator([prose(2000), "</s>"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def model(seed=0, vocab_size=320, context=64, width=16):
    """Its weights are large, so that its logits are peaked and depend on the context."""
    config = GPT2Config(
        vocab_size=vocab_size,
        n_positions=context,
        n_embd=width,
        n_layer=1,
        n_head=2,
        initializer_range=0.4,
        bos_token_id=0,
        eos_token_id=0,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return GPT2LMHeadModel(config).eval()


def save(folder, seed=0, vocab_size=320, **settings):
    model(seed, vocab_size, **settings).save_pretrained(folder)
    tokenizer(vocab_size).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def plain_logprobs(model, ids):
    """(len(ids) - 1, V) in float64: row i predicts token i + 1."""
    return (
        model(input_ids=torch.tensor([ids], device=model.device))
        .logits[0, :-1]
        .double()
        .log_softmax(-1)
        .cpu()
    )


def plain_nll(model, ids):
    """The NLL of each token after the first."""
    return (
        -plain_logprobs(model, ids)[torch.arange(len(ids) - 1), ids[1:]] if len(ids) > 1 else torch.zeros(0)
    )


def plain_sliding(model, ids, window, stride):
    """The summed NLL and the count of tokens that the loop of Hugging Face's guide scores."""
    nll, tokens, reached = 0.0, 0, 0
    for start in range(0, len(ids), stride):
        stop = min(start + window, len(ids))
        new = plain_nll(model, ids[start:stop])[max(reached - start - 1, 0) :]
        nll, tokens, reached = nll + float(new.sum()), tokens + len(new), stop
        if stop == len(ids):
            break
    return nll, tokens
