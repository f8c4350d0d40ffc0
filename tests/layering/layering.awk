# Reads docs/architecture.md and then all sources. Prints each #include that the table forbids.

function complain(text) {
  print text
  failed = 1
}

# The innermost folder of the table that holds `path`, or "".
function folder_of(path) {
  while (sub(/\/[^\/]*$/, "", path)) if (path in folders) return path
  return ""
}

BEGIN { for (i = 2; i < ARGC; ++i) exists[ARGV[i]] }

FILENAME == ARGV[1] {
  if (/^\| Folder \|/) in_table = 1
  if (!/^\|/) in_table = 0
  if (!in_table || !/^\| `/) next
  gsub(/[` ]/, "")
  columns = split($0, column, "|")
  folder = column[2]
  split(column[columns - 1], names, ",")
  for (i in names) {
    used = (names[i] in folders) ? names[i] : "src/" names[i]
    if (!(used in folders)) complain(FILENAME ": " folder " names " names[i] ", which is not above it")
    for (other in folders) if ((used, other) in allowed) allowed[folder, other]
  }
  folders[folder]
  allowed[folder, folder]
  next
}

FNR == 1 {
  folder = folder_of(FILENAME)
  if (folder == "") complain(FILENAME " is in no folder of the table in " ARGV[1])
}

/^[ \t]*#[ \t]*include[ \t]*["<]/ && folder != "" {
  split($0, part, /["<>]/)
  place = FILENAME ":" FNR ": "
  if (part[2] ~ /(^|\/)\.\.?\//) complain(place "the path has a dot in place of a folder")
  # The simulator and the verifier run only in the hccl command.
  if (part[2] ~ /^absl\/container\/.*hash_/ && FILENAME !~ /^src\/compiler\/(sim|verify)\//) {
    complain(place "abseil's tables do not survive a failed allocation; use base/hash_map.h")
  }
  split("src/,include/,", roots, ",")
  for (i in roots) {
    if (!((roots[i] part[2]) in exists)) continue
    used = folder_of(roots[i] part[2])
    if (!((folder, used) in allowed)) complain(place folder " may not include " used "; see " ARGV[1])
  }
}

/absl::Str(Append)?Format\(/ && FILENAME ~ /^src\// && FILENAME !~ /^src\/(cli|chart)\// {
  complain(FILENAME ":" FNR ": abseil's formatting does not survive a failed allocation; use FormatText")
}

# CUDA is reached only through the interfaces Gate and DeviceStream.
FILENAME ~ /^src\/(ir|offload|scheduler|comm)\// && tolower($0) ~ /cuda/ {
  complain(FILENAME ":" FNR ": only src/cuda and the folders above it may know of CUDA")
}

END { exit failed }
