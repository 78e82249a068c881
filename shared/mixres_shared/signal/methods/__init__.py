"""Methods reduce a window to fewer values.

To add one, subclass `Method` in a new file here and list the class in METHODS.
"""

from mixres_shared.signal.methods.bands import Bands
from mixres_shared.signal.methods.lowpass import Lowpass
from mixres_shared.signal.methods.method import Full, Method
from mixres_shared.signal.methods.pool import Pool
from mixres_shared.signal.methods.wavelet import Wavelet

METHODS: tuple[type[Method], ...] = (Full, Wavelet, Pool, Lowpass, Bands)
