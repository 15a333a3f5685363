"""Following the advice of an error gives the right result."""

import re

import pytest

import varpath as vp


def follow(call, advice, expected, **arguments):
    with pytest.raises(vp.VarpathError, match=re.escape(advice)):
        call()
    vp.assert_close([call(**arguments)], [expected], rtol=0, atol=0)


def rewrite(wrong, advice, right, expected):
    with pytest.raises(vp.VarpathError, match=re.escape(advice)):
        wrong()
    vp.assert_close(right(), expected, rtol=0, atol=0)
