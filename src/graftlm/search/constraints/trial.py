"""A program that tries grammars out. It runs as a process of its own, since a compiler cannot be interrupted.

It reads a JSON list of grammars. For each it prints a line: what is wrong with it, or an empty string.
"""

import json
import random
import sys
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

EMPTY = "nothing can fit it"
SLOW = "it is too slow to compile or to follow"
SECONDS, STEPS, MEMORY = 0.5, 200, 4 * 2**30
LIMITS = LLParserLimits(precompute_large_lexemes=False, verbose_errors=False)


def fault_of(grammar: str) -> str:
    """Compiles the grammar, and follows it along random bytes."""
    start, rng = time.process_time(), random.Random(0)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS)
    for step in range(STEPS):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        if matcher.is_error():
            error = matcher.get_error()
            if "NoExtension" in error:
                return SLOW if step > 1 else EMPTY
            return SLOW if step or "fuel" in error or "too " in error.lower() else error
        if time.process_time() - start > SECONDS:
            return SLOW
        if not allowed:
            break
        matcher.consume_token(rng.choice(allowed))
    return ""


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    for text in json.load(sys.stdin):
        print(json.dumps(fault_of(text)), flush=True)
