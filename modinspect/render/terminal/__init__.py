"""Text for a terminal: trees and tables, written as plain lines, which is fast at any length."""
