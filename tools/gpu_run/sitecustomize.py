"""Python runs this at start-up. An editable install of torch_ort would hide the bundle's copy."""

import sys

sys.meta_path[:] = [each for each in sys.meta_path if "torch_ort" not in each.__module__]
