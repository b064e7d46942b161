#include "check.h"
#include "cpu/dispatch.h"

int main() {
  using namespace gradkeel;
  test::test_math();
  for (const std::string& name : available_instruction_sets()) {
    select_instruction_set(name);
    test::test_narrow_types();
    test::test_step();
    test::test_summary();
    std::printf("%s ok\n", name.c_str());
  }
}
