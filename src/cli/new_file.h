#pragma once

#include "base/new_file.h"
