"""`python -m afe` is the `afe` command."""

import sys

from .tools.afe import main

sys.exit(main())
