"""Write the sample cameras' video files to the directory in the first argument."""

import sys
from pathlib import Path

from app.demo_data import write_demo_videos

output_directory = Path(sys.argv[1])
output_directory.mkdir(exist_ok=True)
write_demo_videos(output_directory)
