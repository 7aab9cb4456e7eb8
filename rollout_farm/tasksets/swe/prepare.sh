# Puts the repository at commit $1, and removes every trace of what came after it. Prints the id of a snapshot of the
# working tree, and then the PATH to work with.
set -e
exec 3>&1 >&2
base=$(git rev-parse --verify "$1^{commit}")

# SWE-bench's images hold their changes to a project's set-up in one more commit.
if [ "$(git rev-parse HEAD)" != "$base" ] && [ "$(git log -1 --format='%P %s')" != "$base SWE-bench" ]; then
  git reset --quiet --hard "$base"
fi

# Earlier tags stay, since projects work out their version from them.
dir=$(git rev-parse --git-dir)
{ git symbolic-ref --quiet HEAD || :; git for-each-ref --merged HEAD --format='%(refname)' refs/tags; } >"$dir/kept"
git for-each-ref --format='%(refname)' | grep -vxF -f "$dir/kept" | sed 's/^/option no-deref\ndelete /' |
  git update-ref --stdin
for remote in $(git remote); do git remote remove "$remote"; done
(cd "$dir" && rm -rf kept logs worktrees lost-found ORIG_HEAD FETCH_HEAD objects/pack/*.keep objects/info/commit-graph*)
if ls "$dir"/objects/pack/*.promisor >/dev/null 2>&1; then
  # A partial clone lacks some earlier files, and `git repack` leaves its packs as they are.
  mkdir "$dir/kept"
  git pack-objects --all --indexed-objects --missing=allow-any -q "$dir/kept/pack" </dev/null
  (cd "$dir" && rm -rf objects/pack objects/?? && mv kept objects/pack)
else
  git repack -a -d -q
  git prune --expire=now
fi
rm -f "$dir/objects/info/alternates"
if git fsck --unreachable --no-reflogs --connectivity-only 2>/dev/null | grep -m 3 '^unreachable'; then
  echo "later objects are still in the repository"
  exit 1
fi

# The image's own uncommitted files are not the agent's work.
cp "$dir/index" "$dir/snapshot"
GIT_INDEX_FILE="$dir/snapshot" git add --all
GIT_INDEX_FILE="$dir/snapshot" git write-tree >&3
rm "$dir/snapshot"

for conda in /opt/miniconda3 /opt/conda; do
  if [ -d "$conda/envs/testbed/bin" ]; then PATH="$conda/envs/testbed/bin:$PATH"; fi
done
echo "$PATH" >&3
