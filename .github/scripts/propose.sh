#!/usr/bin/env bash
# Adds the results in the folder $1 to the published matrix, and opens a pull request with them.
set -euo pipefail

[ -d "$1" ] || exit 0 # No cell was empty.
make .venv/ready
.venv/bin/python -m docs.publish releases
make docs RESULTS="$1"
git add docs
git diff --cached --quiet && exit

branch=matrix/$GITHUB_RUN_ID
git switch --create "$branch"
git -c user.name='github-actions[bot]' -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
  commit --message "Fill the matrix"
gh auth setup-git
git push origin "$branch"
gh pr create --head "$branch" --title "Fill the matrix" --body "$(make --silent docs-counts)"
