#include "runtime/cuda/device/disk_cache.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/cuda/device/files.h"

namespace torch_ort::runtime::cuda {
namespace {

namespace fs = std::filesystem;

Compiler compiler_named(const std::string& name) {
  return {name, [](const std::string& text, const fs::path& binary) {
            write_file(binary, "compiled " + text);
          }};
}

class DiskCacheTest : public testing::Test {
 protected:
  DiskCacheTest() { fs::remove_all(root); }
  ~DiskCacheTest() override { fs::remove_all(root); }

  // As a new process would.
  DiskCache::Binary get(const std::string& source, const std::string& compiler = "cc ") const {
    auto binary = DiskCache(root).get(source, compiler_named(compiler));
    EXPECT_EQ(read_file(binary.path), "compiled " + compiler + source);
    return binary;
  }

  // Runs each task in a process of its own, all at once.
  static void expect_to_pass(int processes, const std::function<void()>& task) {
    for (int i = 0; i < processes; ++i) {
      if (fork() != 0) continue;
      task();
      _exit(static_cast<int>(HasFailure()));
    }
    for (int i = 0; i < processes; ++i) {
      int status = -1;
      wait(&status);
      EXPECT_EQ(status, 0);
    }
  }

  fs::path root = testing::TempDir() + "torch_ort_disk_cache_" + std::to_string(getpid());
};

TEST_F(DiskCacheTest, IsKeyedOnSourceAndCompiler) {
  EXPECT_TRUE(get("a").is_new);
  EXPECT_FALSE(get("a").is_new);
  EXPECT_TRUE(get("b").is_new);
  EXPECT_TRUE(get("a", "newer cc ").is_new);
  EXPECT_FALSE(get("a").is_new);
}

TEST_F(DiskCacheTest, ReplacesACorruptEntry) {
  const fs::path binary = get("a").path;
  for (const fs::path& file : {binary, fs::path(binary).replace_extension(".cu")}) {
    for (const char* contents : {"", "compiled cc b"}) {
      write_file(file, contents);
      EXPECT_TRUE(get("a").is_new);
    }
    fs::remove(file);
    EXPECT_TRUE(get("a").is_new);
  }
  EXPECT_FALSE(get("a").is_new);
}

TEST_F(DiskCacheTest, ReadsAFolderThatItCannotWrite) {
  expect_to_pass(1, [&] {
    constexpr uid_t kNobody = 65534;
    ASSERT_TRUE(geteuid() != 0 || seteuid(kNobody) == 0);  // root could write anyway
    const fs::path folder = get("a").path.parent_path();
    fs::permissions(folder, fs::perms::owner_write, fs::perm_options::remove);
    EXPECT_FALSE(get("a").is_new);
    const fs::path temporary = get("b").path.parent_path();
    EXPECT_NE(temporary, folder);
    fs::remove_all(temporary);
    fs::permissions(folder, fs::perms::owner_all);
  });
}

TEST_F(DiskCacheTest, IsPrivateAndTrustsNothingElse) {
  const fs::path folder = get("a").path.parent_path();
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  fs::permissions(folder, fs::perms::all);
  EXPECT_NE(get("a").path.parent_path(), folder);
}

TEST_F(DiskCacheTest, ServesConcurrentProcesses) {
  expect_to_pass(8, [&] {
    for (int i = 0; i < 200; ++i) get(std::to_string(i % 50));
  });
  EXPECT_EQ(std::ranges::distance(fs::directory_iterator(get("0").path.parent_path())), 2 * 50);
}

TEST_F(DiskCacheTest, StaysWithinItsCapacity) {
  DiskCache cache(root, 32);
  for (int i = 0; i < 200; ++i) {
    const fs::path binary = cache.get(std::to_string(i), compiler_named("cc ")).path;
    EXPECT_LE(std::ranges::distance(fs::directory_iterator(binary.parent_path())), 2 * 32);
  }
}

}  // namespace
}  // namespace torch_ort::runtime::cuda
