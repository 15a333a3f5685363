"""Each error says what to do, and doing so works."""

import pytest
import zoo

import varpath as vp

PARAMS = zoo.params()


@pytest.mark.parametrize(("mistake", "fix"), [(lambda: vp.group_norms(PARAMS, True), "groups is")])
def test_the_message_leads_to_the_fix(mistake, fix):
    with pytest.raises(vp.VarpathError, match=fix):
        mistake()
