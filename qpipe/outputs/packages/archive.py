"""Makes zip files whose bytes depend only on the files in them."""

import io
import stat
import zipfile
from collections.abc import Mapping

from qpipe.outputs.folder import Content

_UNIX = 3


def zipped(files: Mapping[str, Content]) -> bytes:
    """Compresses nothing, since the builds of zlib do not all give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            entry = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
            entry.create_system, entry.external_attr = _UNIX, (stat.S_IFREG | 0o644) << 16
            archive.writestr(entry, bytes(files[name]))
    return buffer.getvalue()
