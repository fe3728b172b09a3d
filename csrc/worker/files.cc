#include "worker/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace asyncnnfw::worker {

namespace fs = std::filesystem;

KeptFiles::KeptFiles(const std::string& folder) : folder_(folder) {
  if (folder.empty()) return;
  for (const auto& entry : fs::recursive_directory_iterator(folder_)) {
    if (!entry.is_regular_file()) continue;
    auto& [path, mapping] = files_.emplace_back();
    path = entry.path();
    Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC), path.c_str());
    if (size_t size = entry.file_size()) mapping = SharedMapping(file, 0, size);
  }
}

void KeptFiles::restore() const {
  if (folder_.empty()) return;
  fs::create_directories(folder_.parent_path());
  mkdir(folder_.c_str(), 0700);
  // Another user may have taken the name since.
  if (struct stat status; lstat(folder_.c_str(), &status) != 0 || status.st_uid != geteuid()) {
    throw std::system_error(EACCES, std::generic_category(), folder_);
  }
  for (const auto& [path, mapping] : files_) {
    if (std::error_code missing; fs::file_size(path, missing) == mapping.size()) continue;
    fs::create_directories(path.parent_path());
    Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), path.c_str());
    file.append({mapping.data(), mapping.size()});
  }
}

}  // namespace asyncnnfw::worker
