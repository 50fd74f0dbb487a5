import numpy as np
import pandas as pd
import pytest
from sklearn.utils import check_array

from nearkin.utils.validation import as_rows


@pytest.mark.parametrize("first_dtype", ["float32", "int32", "int64", "bool", "Float64"])
@pytest.mark.parametrize("second_dtype", ["float32", "float64", "int32"])
def test_as_rows_converts_frames_as_scikit_learn_does(first_dtype, second_dtype):
    frame = pd.DataFrame({"a": [0, 1], "b": [2**24 + 1, 3]})
    frame = frame.astype({"a": first_dtype, "b": second_dtype})
    np.testing.assert_array_equal(as_rows(frame), check_array(frame), strict=True)


def test_as_rows_rejects_frame_without_rows():
    with pytest.raises(ValueError, match="0 sample"):
        as_rows(pd.DataFrame({"a": np.empty(0)}))
