"""What a build tells and leaves behind: report.json, the terminal summary, HTML, JUnit, and the output folder."""
