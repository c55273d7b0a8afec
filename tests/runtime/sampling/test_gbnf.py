"""GBNF against the `regex` package, whose patterns can recurse."""

import random

import pytest
import regex

from tests.checkpoints import EOS, tokenizer
from tests.runtime.sampling.matchers import accepts, allowed_tokens, compiler, grammar_of, samples

JSON_GRAMMAR = r"""
root    ::= record
item    ::= record | list | text | figure | ("true" | "false" | "null") gap
record  ::= "{" gap (
              text ":" gap item      # the first member
              ("," gap text ":" gap item)*
            )? "}" gap
list    ::= "[" gap (item ("," gap item)*)? "]" gap
text    ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\"" gap
figure  ::= "-"? ("0" | [1-9] [0-9]{0,8}) ("." [0-9]+)? gap
gap     ::= ([ \t\n] gap)?
"""
JSON_PATTERN = r"""(?x)(?(DEFINE)
    (?P<text>"([^"\\\x00-\x1F]|\\(["\\/bfnrt]|u[0-9a-fA-F]{4}))*"\s*)
    (?P<item>(?&record)|\[\s*((?&item)(,\s*(?&item))*)?\]\s*|(?&text)
        |(-?(0|[1-9][0-9]{0,8})(\.[0-9]+)?|true|false|null)\s*))
    (?P<record>\{\s*((?&text):\s*(?&item)(,\s*(?&text):\s*(?&item))*)?\}\s*)"""

FORMS = {
    "comments": ('# start: here\nroot ::= "a#" # one\n# two\n  [#b] # three', "a#[#b]", ["a##"]),
    "bars at the ends": ('root ::=\n  "a" |\n  "b" |\r\n  "c"\n', "[abc]", ["a", "c"]),
    "bars at the starts": ('root ::= "a"\n  | "b" x\n  | "c"\nx ::= "!"', "a|b!|c", ["b!"]),
    "empty alternatives": ('root ::= "<" gap ">"\ngap ::= | " " | ""', "< ?>", ["<>", "< >"]),
    "counts": ('root ::= "ab"{2} [c]{ 1 , 3 } "d"{2,} "e"{0}', "ababc{1,3}dd+", ["ababcccddd"]),
    "stacked operators": ('root ::= "a"{2}+? "."', r"(aa)*\.", [".", "aaaa."]),
    "escapes": (
        r'root ::= "\x41\u00e9\U0001F9A9\t\"\\\[" [\u0041-\u0043\]\-] "\x7f\x00"',
        r'Aé🦩\t"\\\[[A-C\]-]\x7f\x00',
        ['Aé🦩\t"\\[-\x7f\x00'],
    ),
    "classes": ("root ::= [-+*/] [a^&&~~] [[:] [x-]", r"[-+*/][a^&~][\[:][x-]", ["/&[-", "-~:x"]),
    "negated classes": (r'root ::= [^\n"a-z]{3} [ぁ-ん]', r'[^\n"a-z]{3}[ぁ-ん]', ["Aé🦩の"]),
    "any character": ('root ::= . "x" .', "(?s).x.", ["\nx🦩"]),
    "names": (
        'root ::= a-b a_b aB AB start 2nd\na-b ::= "1"\na_b ::= "2"\naB ::= "3"\nAB ::= "4"\n'
        'start ::= "5"\n2nd ::= "6"',
        "123456",
        ["123456"],
    ),
    "a rule that takes its follower's text": (
        'root ::= word "ing"\nword ::= [sgin]+',
        "[a-z]+ing",
        ["singing"],
    ),
    "the same, with recursion": (
        'root ::= "(" root ")" | word "s" | number "." | number\n'
        'word ::= [a-z]{1,4}\nnumber ::= [0-9]+ ("." [0-9]+)?',
        r"(\((?1)\)|[a-z]{1,4}s|[0-9]+(\.[0-9]+)?\.?)",
        ["((sss))", "(1.)", "(1.5.)", "1"],
    ),
    "a keyword that begins a longer one": (
        'root ::= "[" root "]" | "in" "te" "x" | "integer"',
        r"(\[(?1)\]|intex|integer)",
        ["[intex]", "integer"],
    ),
    "left recursion": ('root ::= root "+" [0-9] | [0-9]', r"\d(\+\d)*", ["1+2+3"]),
    "deep right recursion": ('root ::= "a" root | "."', r"a*\.", ["a" * 5000 + "."]),
    "deep mutual recursion": (
        'root ::= "a" other | "."\nother ::= "b" root',
        r"(ab)*\.",
        ["ab" * 1100 + "."],
    ),
    "nested options": ("root ::= " + "([ab] " * 60 + ")?" * 60, "[ab]{0,60}", ["", "ab" * 30]),
    "3,000 alternatives": (
        "root ::= " + " | ".join(f'"topic {n}"' for n in range(3000)),
        r"topic [12]?\d{1,3}",
        ["topic 2999"],
    ),
    "JSON": (JSON_GRAMMAR, JSON_PATTERN, ['{ "a": [1.5, {"\\u00e9": null}] }\n']),
}


@pytest.mark.parametrize(("source", "pattern", "examples"), FORMS.values(), ids=FORMS)
def test_the_forms_that_people_write(source, pattern, examples):
    grammar = grammar_of(grammar=source)
    texts = samples(grammar, 10)
    assert texts
    assert [text for text in texts if not regex.fullmatch(pattern, text)] == []
    assert [text for text in examples if not accepts(grammar, text)] == []


def test_tokens_by_name_and_by_id():
    start, end, letter = tokenizer().convert_tokens_to_ids(["<think>", "</think>", "q"])
    source = f'root ::= <think> !</think>* <[{end}]> ("yes" | "no")'
    matcher = grammar_of(grammar=source).matcher()
    assert allowed_tokens(matcher).nonzero()[0].tolist() == [start]
    assert matcher.consume_tokens([start, letter])
    assert not allowed_tokens(matcher)[EOS]
    assert matcher.consume_tokens([end, *compiler().vocabulary.tokenize_bytes(b"no")])
    assert matcher.is_accepting()


def random_expression(rng, depth, rules):
    """As GBNF and as a pattern. A rule is used only after a character, for `regex`'s sake."""
    kind = rng.choice(["text", "class", "rule"] + ["and", "or", "repeat"] * depth)
    if kind == "text":
        text = "".join(rng.choices("abc", k=rng.randint(0, 3)))
        return f'"{text}"', text
    if kind == "class":
        characters = f"[{''.join(rng.sample('abc', rng.randint(1, 2)))}]"
        return characters, characters
    if kind == "rule":
        character = rng.choice("abc")
        rule = rng.choice(rules)
        return f'("{character}" {rule})', f"{character}(?&{rule})"
    if kind == "repeat":
        source, pattern = random_expression(rng, depth - 1, rules)
        counts = rng.choice(["*", "+", "?", "?", "{2}", "{1,2}"])
        return f"({source}){counts}", f"(?:{pattern}){counts}"
    parts = [random_expression(rng, depth - 1, rules) for _ in range(rng.randint(2, 3))]
    sources, patterns = zip(*parts, strict=True)
    if kind == "and":
        return " ".join(sources), "".join(patterns)
    return f"({' | '.join(sources)})", f"(?:{'|'.join(patterns)})"


def random_grammar(rng):
    rules = ["root", "second", "third"]
    source = ""
    definitions = ""
    for rule in rules:
        body, pattern = random_expression(rng, rng.randint(1, 3), rules)
        ending = rng.choice(["a", "bc", "cab", ""])
        source += f'{rule} ::= {body} | "{ending}"\n'
        definitions += f"(?P<{rule}>{pattern}|{ending})"
    return source, regex.compile(f"(?(DEFINE){definitions})(?&root)")


def assert_same_language(matcher, pattern, text, length):
    """Over all texts that go on from `text` for up to `length` letters."""
    allowed = allowed_tokens(matcher) if matcher else None
    assert bool(matcher and allowed[EOS]) == bool(pattern.fullmatch(text)), text
    for letter in "abc" if length else "":
        (token,) = compiler().vocabulary.tokenize_bytes(letter.encode())
        following = None
        if matcher and allowed[token]:
            following = matcher.deep_copy()
            following.consume_token(token)
        assert_same_language(following, pattern, text + letter, length - 1)


@pytest.mark.parametrize("seed", range(3))
def test_random_grammars_have_exactly_their_language(seed):
    rng = random.Random(seed)
    for _ in range(30):
        source, pattern = random_grammar(rng)
        assert_same_language(grammar_of(grammar=source).matcher(), pattern, "", 5)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('first ::= "a"', "no rule named root"),
        ('root ::= wrd\nword ::= "a"', "'wrd' is not defined; the nearest known one is 'word'"),
        ('root ::= "a"\nnext ::= "b', "line 2: a string or a character class is not closed"),
        ('root ::= ("a"', r"expected `\)`"),
        (r"root ::= [\d]", r"no escape \\d"),
        ('root ::= "a"{3,2}', "out of order"),
        ('root ::= "a"{99999999}', "above 1000000"),
        ("root ::= <missing>", "<missing> is not a token"),
        ("root ::= " + "(" * 10**5, "100 levels"),
        ('root ::= "a"' + "?" * 10**4, "nested too deeply"),
        (
            "root ::= r0\n"
            + "".join(f'r{n} ::= "a" r{n + 1} | "b"\n' for n in range(900))
            + 'r900 ::= "(" root ")"',
            "1500 levels",
        ),
        ("start: r0\n" + "".join(f'r{n}: "a" r{n + 1}?\n' for n in range(4000)), "1500 levels"),
    ],
    ids=range(12),
)
def test_a_bad_grammar_is_refused_with_its_cause(source, message):
    with pytest.raises(ValueError, match=message):
        grammar_of(grammar=source)
