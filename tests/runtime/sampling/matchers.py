"""Driving a grammar's matcher without an engine."""

import functools

import numpy as np

from stepgraph import SamplingParams
from stepgraph.runtime.sampling.grammars.compiler import GrammarCompiler
from stepgraph.runtime.sampling.grammars.vocabulary import Vocabulary
from stepgraph.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import EOS, VOCAB_SIZE, tokenizer


@functools.cache
def compiler():
    return GrammarCompiler(Vocabulary(Tokenizer(tokenizer()), VOCAB_SIZE, frozenset([EOS])))


def grammar_of(**structure):
    return compiler().grammar(SamplingParams(structured_outputs=structure))


def allowed_tokens(matcher):
    """It fails at a dead end, where a request would end with an error."""
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    assert not matcher.is_error(), matcher.get_error()
    return np.unpackbits(mask, bitorder="little").view(bool)


def accepts(grammar, text):
    matcher = grammar.matcher()
    tokens = compiler().vocabulary.tokenize_bytes(text.encode())
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


@functools.cache
def _weights():
    """They favour the tokens that end something, so that a walk ends."""
    vocabulary = compiler().vocabulary
    weights = np.ones(vocabulary.mask_words * 32)
    for characters, weight in {'"': 100, ",]}": 8, " \t\r\n": 0.1, "\\": 30}.items():
        for character in characters:
            weights[vocabulary.tokenize_bytes(character.encode())] = weight
    weights[EOS] = 10
    return weights


def samples(grammar, count, max_tokens=300):
    """The texts of random walks. Those that run past `max_tokens` are left out."""
    rng = np.random.default_rng(0)
    texts = []
    for _ in range(count):
        matcher = grammar.matcher()
        tokens = []
        while len(tokens) < max_tokens:
            totals = (_weights() * allowed_tokens(matcher)).cumsum()
            token = int(totals.searchsorted(rng.random() * totals[-1], "right"))
            if token == EOS:
                texts.append(tokenizer().backend_tokenizer.decode(tokens, False))
                break
            assert matcher.consume_token(token)
            tokens.append(token)
    return texts
