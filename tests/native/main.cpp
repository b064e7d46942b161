#include "check.h"
#include "cpu/dispatch.h"

int main(int count, char** arguments) {
  using namespace gradkeel;
  const std::string option = count > 1 ? arguments[1] : "";
  test::has_one_large_size = option == "--brief";
  test::test_math();
  for (const std::string& name : available_instruction_sets()) {
    if (option.rfind("--only=", 0) == 0 && option != "--only=" + name) continue;
    select_instruction_set(name);
    test::test_formats();
    test::test_narrow_types();
    test::test_step();
    test::test_summary();
    std::printf("%s ok\n", name.c_str());
  }
}
