import triton

from stepgraph.kernels.host_math import cdiv, next_power_of_2


def test_they_agree_with_tritons():
    for n in [*range(300), 2**20 - 1, 2**20, 2**20 + 1]:
        assert next_power_of_2(n) == triton.next_power_of_2(n)
        assert [cdiv(n, x) for x in (1, 7, 64)] == [triton.cdiv(n, x) for x in (1, 7, 64)]
